import importlib.metadata
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lorakit.runfolder import is_complete
from support import ROOT
from support.commands import Command, run_arguments


def needed_by(name, extra, seen):
    if (key := (canonicalize_name(name), extra)) not in seen:
        seen.add(key)
        for needed in map(Requirement, importlib.metadata.requires(name) or []):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                for each in ("", *needed.extras):
                    needed_by(needed.name, each, seen)
    return seen


@pytest.mark.slow
def test_a_plain_install_has_all_that_training_imports():
    """Hides whatever only the extras brought in."""
    plain = {name for name, _ in needed_by("lorasync", "", set())}
    owners = importlib.metadata.packages_distributions()
    hidden = [module for module, names in owners.items() if not plain & set(map(canonicalize_name, names))]
    assert "papermill" in hidden
    modules = ["train.script", "task.evaluate", "task.grader", "local.engine.server", "analysis.report"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    code += "".join(f"; import lorakit.{module}" for module in [*modules, "launch.jobs.launcher"])
    subprocess.run([sys.executable, "-c", code], check=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
def test_the_wheel_holds_both_packages_and_trains_outside_the_checkout(tmp_path):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site-packages", tmp_path / "elsewhere"
    expected, skip = set(), shutil.ignore_patterns("__pycache__", ".*", "ruff.toml", "build", "*.egg-info")
    for package, folder in {"lorasync": "lib", "lorakit": "notebooks/lorakit"}.items():
        root = shutil.copytree(ROOT / folder, source / folder, ignore=skip)
        expected |= {f"{package}/{file.relative_to(root)}" for file in root.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected

    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    elsewhere.mkdir()
    options = {"program": [site / "bin/lorasync"], "env": {"PYTHONPATH": str(site)}, "cwd": elsewhere}
    with Command(tmp_path / "log", *run_arguments("run", steps=1, replicas=1), **options) as command:
        assert command.finish() == 0, command.output
    assert is_complete(elsewhere / "run/final-adapter")
    assert str(site) in (elsewhere / "run/final-adapter/adapter_config.json").read_text()  # the wheel's own toy model
