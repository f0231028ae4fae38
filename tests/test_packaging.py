import importlib.metadata
import os
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needed_by(name, extra, seen):
    if (key := (canonicalize_name(name), extra)) not in seen:
        seen.add(key)
        for needed in map(Requirement, importlib.metadata.requires(name) or []):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                for each in ("", *needed.extras):
                    needed_by(needed.name, each, seen)
    return seen


@pytest.mark.slow
def test_a_plain_install_has_all_that_training_imports(wheel, tmp_path):
    """Hides whatever only the extras brought in."""
    plain = {name for name, _ in needed_by("lorasync", "", set())}
    owners = importlib.metadata.packages_distributions()
    hidden = [module for module, names in owners.items() if not plain & set(map(canonicalize_name, names))]
    assert "papermill" in hidden
    modules = ["train.script", "train.trainer", "task.evaluate", "task.algebra_process", "local.engine.server"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    code += "".join(f"; import lorakit.{module}" for module in [*modules, "analysis.report", "launch.on_jobs"])
    command = [sys.executable, "-c", code]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, env=os.environ | wheel.env, cwd=tmp_path)


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_both_packages(wheel):
    """launch/test_local.py trains from it."""
    assert {name for name in zipfile.ZipFile(wheel.file).namelist() if ".dist-info" not in name} == wheel.sources
