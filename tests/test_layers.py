"""Each part imports only what lies below it, so there is no circle. `lib` keeps to its size."""

import ast
import graphlib
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest

from support import ROOT

LIB, KIT = ROOT / "lib", ROOT / "notebooks/lorakit"
TOP = {file.stem for file in KIT.glob("*.py")}
BASE = TOP | {"runfolder"}
ALLOWED = {
    LIB / "sync": set(),
    LIB / "proxy": {"sync"},
    KIT / "runfolder": TOP - {"recipe"},
    KIT / "task": BASE,
    KIT / "local": BASE | {"task"},
    KIT / "train": BASE | {"task"},
    KIT / "analysis": BASE | {"task"},
    KIT / "launch/jobs": BASE,
    KIT / "launch": BASE | {"task", "local", "train", "analysis", "launch/jobs"},
}


def sources(folder, pattern="*.py"):
    files = [file for file in folder.glob(pattern) if "build" not in file.relative_to(folder).parts]
    assert files, f"{folder} has moved"
    return files


def nodes(files):
    return ((file, node) for file in files for node in ast.walk(ast.parse(file.read_text())))


def outside_imports(files):
    for _, node in nodes(files):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def part_of(path, root):
    """A folder of a package, or a module at its top."""
    steps = path.relative_to(root).with_suffix("").parts
    return "launch/jobs" if steps[:2] == ("launch", "jobs") else steps[0]


def parts_imported(root):
    graph = defaultdict(set)
    for file, node in nodes(sources(root, "**/*.py")):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                graph[part_of(file, root)].add(part_of(module / alias.name, root))
    return {part: imported - {part, "__version__"} for part, imported in graph.items()}


@pytest.mark.parametrize("root", [LIB, KIT], ids=["lib", "kit"])
def test_each_folder_imports_only_what_lies_below_it(root):
    graph = parts_imported(root)
    for folder in (file.parent for file in sources(root, "*/__init__.py") + list(root.glob("*/jobs/__init__.py"))):
        assert graph[part_of(folder, root)] <= ALLOWED[folder], folder
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle


@pytest.mark.parametrize("part", ["runfolder", "task", "analysis", "launch", "launch/jobs"])
def test_only_train_imports_trl(part):
    assert "trl" not in set(outside_imports(sources(KIT / part)))


def test_no_module_takes_anothers_private_name():
    files = sources(LIB, "**/*.py") + sources(KIT, "**/*.py")
    ours = [(file, node) for file, node in nodes(files) if isinstance(node, ast.ImportFrom) and node.level]
    names = [(file.name, alias.name) for file, node in ours for alias in node.names]
    assert [pair for pair in names if pair[1].startswith("_") and not pair[1].startswith("__")] == []
    assert [file.name for file in files if file.name.startswith("_") and not file.name.startswith("__")] == []


def test_lib_needs_neither_the_kit_nor_its_own_name():
    files = sources(LIB, "**/*.py")
    assert not {"lorakit", "lorasync"} & set(outside_imports(files))
    assert [file.name for file in files if "lorakit" in file.read_text()] == ["cli.py"]
    light = {"aiohttp", "yarl", "msgspec", "prometheus_client", "uvloop", *sys.stdlib_module_names}
    assert set(outside_imports(set(files) - {LIB / "background.py"})) <= light


def test_lib_has_at_most_3600_lines():
    assert sum(file.read_text().count("\n") for file in sources(LIB, "**/*.py")) <= 3_600


@pytest.mark.slow
def test_mypy_reports_a_wrong_call_from_the_kit_into_lib(tmp_path):
    wrong = tmp_path / "wrong.py"
    wrong.write_text("from lorakit.vllm_flags import slots_needed\n\nslots_needed('four')\n")
    cache = tmp_path / "cache"
    if (ROOT / ".mypy_cache").is_dir():
        shutil.copytree(ROOT / ".mypy_cache", cache)
    command = [sys.executable, "-m", "mypy", "--cache-dir", cache, wrong]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert 'Argument 1 to "slots_needed" has incompatible type "str"' in report and "Found 1 error" in report
