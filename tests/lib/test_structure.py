"""What keeps the code easy to follow, and the names that it had before."""

import ast
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

from harness import PACKAGE
from lorasync import proxy, sync

FILES = [file for part in (sync, proxy) for file in Path(part.__file__).parent.glob("*.py")]
WRITERS = {
    "sync/replica": ["listed", "answered", "failures"],
    "sync/watch": ["standing", "why_down", "unseen", "startup_errors", "info"],
    "sync/pause": ["paused", "active"],
    "sync/install": ["loading"],
    "sync/versions": ["state"],
    "sync/broadcast": ["live", "retired", "copies", "tries", "error", "task", "path"],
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
            # `up` and `unusable` can be set by a program that runs no Watcher.
            if "FunctionDef" in type(function).__name__ and function.name not in ("__init__", "up", "unusable"):
                for node in ast.walk(function):
                    writers[written(node)].add(f"{file.parent.name}/{file.stem}")
    expected = {field: {writer} for writer, fields in WRITERS.items() for field in fields}
    assert {field: writers[field] for field in expected} == expected


def test_the_core_names_the_two_options_only_where_it_chooses_them():
    options, importers = {"courier", "receiver", "policy_check"}, set()
    for file in Path(sync.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and options & {node.module, *(alias.name for alias in node.names)}:
                importers.add(file.stem)
    assert importers - options == {"__init__", "broadcast"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sync.alone", "sync"),
        ("sync.policy", "sync.policy_check"),
        ("sync.inspector", "sync.policy_check"),
        ("sync.parcel", "sync.courier"),
        ("proxy.losses", "proxy.records"),
        ("proxy.pool", "proxy.watch"),
    ],
)
def test_an_earlier_path_gives_the_very_module(old, new):
    part, name = old.split(".")
    as_attribute = getattr(import_module(f"{PACKAGE}.{part}"), name)
    assert import_module(f"{PACKAGE}.{old}") is import_module(f"{PACKAGE}.{new}") is as_attribute


async def test_earlier_classes_and_fields_remain(rig):
    await rig.start(1)
    assert rig.proxy.pool is rig.proxy.watcher and isinstance(rig.proxy.pool, proxy.pool.Pool)
    assert isinstance(rig.proxy._forwarder.losses, proxy.losses.Losses)
