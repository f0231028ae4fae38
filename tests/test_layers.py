"""Each part of the package imports only what lies below it."""

import ast

import pytest

from support import ROOT

BASE = {"errors", "imports", "notes", "presets", "recipe", "runfolder", "trl_fields"}
ALLOWED = {
    "sync": set(),
    "proxy": {"sync"},
    "task": BASE,
    "train": BASE | {"task"},
    "analysis": BASE | {"task", "sync"},
}


def imports(part):
    """Names within the package start with a dot."""
    for file in (ROOT / "lib" / part).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                yield from ("." * bool(node.level) + name.partition(".")[0] for name in names)


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_what_lies_below_it(part):
    assert {name[1:] for name in imports(part) if name[0] == "."} - {part} <= ALLOWED[part]


@pytest.mark.parametrize("part", ["sync", "proxy", "task", "analysis", "launch", "launch/jobs"])
def test_only_train_imports_trl(part):
    assert "trl" not in set(imports(part))
