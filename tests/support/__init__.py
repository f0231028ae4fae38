import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOY_ON_JOBS = ROOT / "tests" / "support" / "toy_on_jobs.toml"

sys.path.append(str(ROOT / "tests" / "lib"))  # for `harness`, in tests and benchmarks alike
