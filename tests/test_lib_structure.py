"""What keeps `lib` easy to follow. These stay here, so that a copy may be laid out as its owner likes."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from lorasync import proxy, sync

FILES = [file for part in (sync, proxy) for file in Path(part.__file__).parent.glob("*.py")]
WRITERS = {
    "sync/replica": ["listed", "answered_at", "failures"],
    "sync/watch": ["standing", "healthy_at", "why_down", "unseen", "startup_errors", "info"],
    "sync/pause": ["paused", "active"],
    "sync/install": ["loading"],
    "sync/versions": ["state"],
    "sync/broadcast": ["live", "unloaded", "copies", "tries", "task", "strength", "replaced"],
    "sync/policy_check": ["idle_base", "probe"],
    "proxy/forward": ["rollouts"],
}


def written(node):
    """The field that this node assigns, deletes from or changes in place."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("pop", "add", "discard", "clear", "update"):
        return getattr(node.func.value, "attr", None)
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        return getattr(node.value if isinstance(node, ast.Subscript) else node, "attr", None)


def test_each_shared_field_has_one_writer():
    writers = defaultdict(set)
    for file in FILES:
        for function in ast.walk(ast.parse(file.read_text())):
            if "FunctionDef" in type(function).__name__ and function.name != "__init__":
                for node in ast.walk(function):
                    writers[written(node)].add(f"{file.parent.name}/{file.stem}")
    expected = {field: {writer} for writer, fields in WRITERS.items() for field in fields}
    assert {field: writers[field] for field in expected} == expected


def test_no_module_uses_anothers_private_name():
    for file in FILES:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not [alias.name for alias in node.names if alias.name.startswith("_")], file
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self" or node.attr == "_replace", (file, node.attr)
