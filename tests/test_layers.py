"""Each part imports only what lies below it, and both packages keep to their size."""

import ast
import shutil
import subprocess
import sys

import pytest

from support import ROOT

LIB, KIT = ROOT / "lib", ROOT / "notebooks/lorakit"
BASE = {"errors", "imports", "notes", "presets", "recipe", "runfolder", "trl_fields"}
BASE |= {file.stem for file in KIT.glob("_*.py")}
ALLOWED = {
    LIB / "sync": set(),
    LIB / "proxy": {"sync"},
    KIT / "task": BASE,
    KIT / "train": BASE | {"task"},
    KIT / "analysis": BASE | {"task"},
}


def sources(folder, pattern="*.py"):
    files = [file for file in folder.glob(pattern) if "build" not in file.relative_to(folder).parts]
    assert files, f"{folder} has moved"
    return files


def imports(files):
    """Names within the package start with a dot."""
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from ("." * bool(node.level) + name.partition(".")[0] for name in names)


@pytest.mark.parametrize("part", ALLOWED, ids=lambda part: part.name)
def test_a_part_imports_only_what_lies_below_it(part):
    assert {name[1:] for name in imports(sources(part)) if name[0] == "."} - {part.name} <= ALLOWED[part]


@pytest.mark.parametrize("part", ["task", "analysis", "launch", "launch/jobs"])
def test_only_train_imports_trl(part):
    assert "trl" not in set(imports(sources(KIT / part)))


def test_lib_needs_neither_the_kit_nor_its_own_name():
    files = sources(LIB, "**/*.py")
    assert not {"lorakit", "lorasync"} & set(imports(files))
    assert [file.name for file in files if "lorakit" in file.read_text()] == ["moved.py"]
    light = {"aiohttp", "yarl", "msgspec", "prometheus_client", "uvloop", *sys.stdlib_module_names}
    assert {name for name in imports(set(files) - {LIB / "background.py"}) if name[0] != "."} <= light


def test_lib_does_not_reach_the_kit_through_an_old_path():
    names = {".".join(file.relative_to(LIB).with_suffix("").parts) for file in sources(LIB, "**/*.py")}
    modules = sorted(name for name in names - {"background"} if "__" not in name)
    code = "import sys; sys.modules['lorakit'] = None" + "".join(f"; import lorasync.{name}" for name in modules)
    subprocess.run([sys.executable, "-c", code], check=True)


def test_both_size_budgets_hold():
    lib, kit = (sum(file.read_text().count("\n") for file in sources(root, "**/*.py")) for root in (LIB, KIT))
    assert lib <= 3_600 and lib + kit <= 15_000, (lib, kit)


@pytest.mark.slow
def test_mypy_reports_a_wrong_call_from_the_kit_into_lib(tmp_path):
    wrong = tmp_path / "wrong.py"
    wrong.write_text("from lorakit.launch.services import slots_needed\n\nslots_needed('four')\n")
    cache = tmp_path / "cache"
    if (ROOT / ".mypy_cache").is_dir():
        shutil.copytree(ROOT / ".mypy_cache", cache)
    command = [sys.executable, "-m", "mypy", "--cache-dir", cache, wrong]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert 'Argument 1 to "slots_needed" has incompatible type "str"' in report and "Found 1 error" in report
