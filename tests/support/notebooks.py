"""Finds the notebooks, and executes one in a temporary folder."""

import json
import sys

import nbformat

from support import ROOT
from support.commands import Command

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("[0-9][0-9]_*.ipynb"))


def cells_of(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4).cells


def broken_claims(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [output.data["text/plain"] for output in outputs if output.get("metadata", {}).get("broken_claim")]


def execute(name, out, *, twice=False, then=(), claims=True, env=None, **parameters):
    """Returns results.json. No process may be left afterwards, and with `claims` all of the text must hold.

    It runs through papermill, as from a shell, or with `twice` as support/reader.py describes. `then` is that
    script's CODE and TAG.
    """
    out.mkdir()
    parameters = json.dumps({"OUT_DIR": out / "out", **parameters}, default=str)
    arguments = [FOLDER / f"{name}.ipynb", out / "done.ipynb"]
    if twice:
        arguments = ["-P", ROOT / "tests/support/reader.py", *arguments, parameters, *then]
    else:
        arguments = ["-m", "papermill", *arguments, "--cwd", FOLDER, "--execution-timeout", 900, "-y", parameters]
    with Command(out / "log", *arguments, program=[sys.executable], env=env) as command:
        assert command.finish() == 0, command.output
    if claims:
        assert broken_claims(nbformat.read(out / "done.ipynb", 4).cells) == []
    assert list(out.glob("out/*.png"))
    return json.loads((out / "out/results.json").read_text())
