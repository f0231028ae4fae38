from pathlib import Path

ROOT = Path(__file__).parents[2]
TOY_ON_JOBS = ROOT / "tests" / "support" / "toy_on_jobs.toml"
