"""What programs can use of the package: its public names with their parameters, and its commands' flags.

Run at a release, `python tests/support/surface.py > tests/stored/surface-VERSION.json` records it.
"""

import ast
import inspect
import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

COMMANDS = ["run", "plan", "doctor", "status", "logs", "stop", "download", "report", "filter", "eval", "proxy"]


def parameters(value):
    """As `name`, `name=` (it has a default), `*name` (by keyword only), `*` and `**`. None if it is no function."""
    if not (callable(value) and (inspect.isclass(value) or inspect.isroutine(value))):
        return None
    try:
        signature = inspect.signature(value)
    except ValueError:  # an exception class with no __init__ of its own
        return None
    words = []
    for each in signature.parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append("*" if each.kind is each.VAR_POSITIONAL else "**")
        else:
            words.append("*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty))
    return words


def defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.ClassDef):
            yield node.name
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
            yield from (f"{node.name}.{method.name}" for method in methods)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from (name.id for name in ast.walk(target) if isinstance(name, ast.Name))


def find(module, name):
    value = import_module(module)
    for part in name.split("."):
        value = getattr(value, part)
    return value


def flags_of(command):
    usage = subprocess.run([sys.executable, "-m", "lorasync", command, "--help"], capture_output=True, text=True).stdout
    return sorted(set(re.findall(r"(?<=\[)--[a-z-]+|(?<=  )--[a-z-]+", usage)))


def surface():
    modules = {}
    for package in ("lorasync", "lorakit"):
        root = Path(import_module(package).__file__).parent
        for path in sorted(root.rglob("*.py")):
            module = ".".join([package, *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__")
            if "._" in module:
                continue
            names = [*defined_in(ast.parse(path.read_text()).body), *getattr(import_module(module), "__all__", [])]
            public = [name for name in names if not re.search(r"(^|\.)_", name) and len(name) > 1]
            # Upper case is a constant. It must stay, and how to call it, if it can be called, is not ours.
            modules[module] = {name: None if name.isupper() else parameters(find(module, name)) for name in public}
    return {"modules": modules, "flags": {command: flags_of(command) for command in COMMANDS}}


if __name__ == "__main__":
    print(re.sub(r"\n {4,}|\n {3}(?=\])", "", json.dumps(surface(), indent=1)))
