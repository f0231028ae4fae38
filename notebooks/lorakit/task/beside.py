"""Finds the files that Python code reads beside itself, by working out the paths that it builds from `__file__`.

The code is read and never run. A string counts only as part of such a path, so a key named "token" names no file.
"""

import ast
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from glob import escape
from pathlib import Path

ANYTHING = "*"  # stands for a part of a path that is known only when the code runs
_ANCHOR = "\0"  # begins each value that comes from `__file__`
_MOST_VALUES = 1000
_PASSES = 4  # how long a chain of names is followed, if they are assigned out of order
_UNCHANGED = ("resolve", "absolute", "expanduser", "as_posix", "abspath", "realpath", "normpath", "str", "fspath")
_JOINS = ("Path", "PurePath", "join", "joinpath", "glob")

Values = set[str]  # all that an expression may be, as patterns for `glob`
Key = tuple[ast.AST | None, str]  # a name, with the function that it is local to


def patterns(modules: Sequence[Path]) -> list[str]:
    """An absolute pattern for each path that these files build from `__file__` and then use."""
    trees = {module: ast.parse(module.read_bytes()) for module in modules}
    names: dict[Key, Values] = defaultdict(set)  # shared, since one module may import another's constants
    readers = {module: _Reader(module, trees[module], names) for module in modules}
    for _, module in itertools.product(range(_PASSES), modules):
        readers[module].note_assignments(trees[module])
    used = {value for module in modules for value in readers[module].used_paths(trees[module])}
    return sorted(re.sub(r"\*+(?!/)", "*", os.path.normpath(value.removeprefix(_ANCHOR))) for value in used)


class _Reader:
    def __init__(self, module: Path, tree: ast.AST, names: dict[Key, Values]) -> None:
        self._file, self._names = _ANCHOR + escape(str(module)), names
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        self._functions = {function.name: function for function in functions}
        self._local_to: dict[ast.AST, ast.AST] = {use: each for each in functions for use in _local_names(each)}

    def note_assignments(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            for target, value in _assignments(node):
                self._names[self._key(target)] |= self.values(value)
            if isinstance(node, ast.Call) and (function := self._functions.get(getattr(node.func, "id", ""))):
                for parameter, value in zip(function.args.args, node.args, strict=False):
                    self._names[function, parameter.arg] |= self.values(value)

    def _key(self, node: ast.AST) -> Key:
        return self._local_to.get(node), getattr(node, "id", None) or getattr(node, "attr", "")

    def used_paths(self, node: ast.AST) -> Iterator[str]:
        """Only whole paths: `HERE / "data" / "a.txt"` uses one file, and giving a path a name uses none."""
        if paths := _anchored(self.values(node)):
            yield from paths
            return
        named = [value for _, value in _assignments(node) if isinstance(node, ast.Assign | ast.AnnAssign)]
        for child in ast.iter_child_nodes(node):
            is_only_named = child in named and _anchored(self.values(child))
            is_being_assigned = isinstance(getattr(child, "ctx", None), ast.Store)
            if not (is_only_named or is_being_assigned):
                yield from self.used_paths(child)

    def values(self, node: ast.AST) -> Values:
        match node:
            case ast.Constant(value=str(text)):
                return {text}
            case ast.Name(id="__file__"):
                return {self._file}
            case ast.Attribute(value=path, attr="parent"):
                return self._parents(path, 1)
            case ast.Subscript(value=ast.Attribute(value=path, attr="parents"), slice=ast.Constant(value=int(level))):
                return self._parents(path, level + 1)
            case ast.Name() | ast.Attribute():
                return set(self._names[self._key(node)])
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return set().union(*map(self.values, items))
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return self._joined("/", [left, right])
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._joined("", [left, right])
            case ast.JoinedStr(values=parts):
                return self._joined("", parts)
            case ast.FormattedValue(value=value):
                return self.values(value)
            case ast.Call():
                return self._of_call(node)
        return set()

    def _of_call(self, call: ast.Call) -> Values:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        owner = getattr(call.func, "value", None)
        is_a_paths_method = owner is not None and _anchored(self.values(owner))
        parts = [owner, *call.args] if owner and is_a_paths_method else call.args
        if not parts:
            return set()
        if name in _UNCHANGED:
            return self.values(parts[0])
        if name in _JOINS:
            return self._joined("/", parts)
        if name == "dirname":
            return self._parents(parts[0], 1)
        last = self.values(parts[-1]) or {ANYTHING}
        if name == "with_name":
            return {f"{folder}/{each}" for folder in self._parents(parts[0], 1) for each in last}
        if name == "with_suffix":
            return {os.path.splitext(path)[0] + each for path in self.values(parts[0]) for each in last}
        if name == "rglob":
            return {f"{folder}/**/{each}" for folder in self.values(parts[0]) for each in last}
        return set()

    def _parents(self, path: ast.AST, levels: int) -> Values:
        paths = _anchored(self.values(path))
        for _ in range(levels):
            paths = set(map(os.path.dirname, paths))
        return paths

    def _joined(self, separator: str, parts: Sequence[ast.AST]) -> Values:
        choices = [sorted(self.values(part)) or [ANYTHING] for part in parts]
        joined = map(separator.join, itertools.islice(itertools.product(*choices), _MOST_VALUES))
        return {value for value in joined if _ANCHOR not in value[1:] and len(value) < 1000}


def _local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[ast.Name]:
    """Each use of a parameter, or of a name that the function assigns."""
    nodes = list(ast.walk(function))
    uses = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {use.id for use in uses if isinstance(use.ctx, ast.Store)}
    return [use for use in uses if use.id in local]


def _assignments(node: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
    match node:
        case ast.Assign(targets=targets, value=value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target=target, value=ast.AST() as value):
            return [(target, value)]
        case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
            return [(target, value)]
    return []


def _anchored(values: Values) -> Values:
    return {value for value in values if value.startswith(_ANCHOR)}
