"""Finds the notebooks, and executes one in a temporary folder."""

import json
import sys

import nbformat

from support import ROOT
from support.commands import Command
from support.reader import as_a_learner_runs_it

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("[0-9][0-9]_*.ipynb"))


def cells_of(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4).cells


def broken_claims(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [output.data["text/plain"] for output in outputs if output.get("metadata", {}).get("broken_claim")]


def write_notebook(path, *sources):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)


def papermill(notebook, out, *, claims=True, env=None, **parameters):
    """Runs the plain command in the folder `out`, where it writes done.ipynb. Returns its exit code and output.

    No process may be left afterwards. With `claims`, text that does not hold is an error.
    """
    values = json.dumps(parameters, default=str)
    arguments = ["-m", "papermill", notebook, "done.ipynb", "--execution-timeout", 900, "-y", values]
    arguments.append("--no-request-save-on-cell-execute")  # which would cost seconds
    env = {"LORASYNC_STRICT_CLAIMS": "1" if claims else "", **(env or {})}
    with Command(out / "log", *arguments, program=[sys.executable], env=env, cwd=out) as command:
        return command.finish(), command.output


def execute(name, out, *, twice=False, then=(), **options):
    """Runs one of the course's notebooks through papermill, far from the checkout. Returns its results.json.

    With `twice`, papermill gets a copy whose cells are repeated and interrupted: see support/reader.py.
    """
    out.mkdir()
    notebook = FOLDER / f"{name}.ipynb"
    if twice:
        nbformat.write(as_a_learner_runs_it(notebook, then), out / notebook.name)
        notebook = out / notebook.name
    code, output = papermill(notebook, out, **{"OUT_DIR": "out"} | options)
    assert code == 0, output
    assert list(out.glob("out/*.png"))
    return json.loads((out / "out/results.json").read_text())
