"""Runs the notebooks in order. Keeps their outputs in place, and figures in figures/.

`run_all.py 03 05` runs only those. It fails if a notebook's text does not hold.
It never starts paid Jobs, and leaves a notebook alone if you save it meanwhile.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
import papermill

HERE = Path(__file__).resolve().parent
NOTEBOOKS = sorted(HERE.glob("[0-9][0-9]_*.ipynb"))


def execute(notebook: Path, result: Path, **parameters: Any) -> Any:
    quiet = {
        "progress_bar": False,
        "request_save_on_cell_execute": False,
        "extra_arguments": ["--IPKernelApp.log_level=CRITICAL"],
    }
    return papermill.execute_notebook(
        notebook,
        result,
        parameters,
        kernel_name="python3",
        cwd=result.parent,
        execution_timeout=1800,
        **quiet,
    )


def tidy(notebook: Any) -> Any:
    """Drop what belongs to one execution: its parameters, paths and timings."""
    notebook.cells = [
        cell
        for cell in notebook.cells
        if "injected-parameters" not in cell.metadata.get("tags", [])
    ]
    notebook.metadata = {
        "kernelspec": notebook.metadata.kernelspec,
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        cell.metadata = {
            key: value
            for key, value in cell.metadata.items()
            if key in ("tags", "jupyter") and value
        }
    for count, cell in enumerate(
        (cell for cell in notebook.cells if cell.cell_type == "code"), 1
    ):
        for holder in (
            cell,
            *(output for output in cell.outputs if "execution_count" in output),
        ):
            holder.execution_count = count
    return notebook


def broken_claims(notebook: Any) -> list[str]:
    """The sentences that `course.claim` has shown."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [
        output.data["text/plain"]
        for output in outputs
        if output.get("metadata", {}).get("broken_claim")
    ]


def refresh(path: Path) -> list[str]:
    """Run one notebook in place. Returns its claims that did not hold."""
    as_it_was = path.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        parameters: dict[str, Any] = {"OUT_DIR": str(out)}
        if "LIVE" in papermill.inspect_notebook(path):
            parameters["LIVE"] = False
        notebook = tidy(execute(path, Path(folder, path.name), **parameters))
        if path.read_bytes() != as_it_was:
            return ["It was edited while it ran. Your edit stays, without new outputs."]
        staged = path.with_name(f".{path.name}.tmp")
        nbformat.write(notebook, staged)
        staged.replace(path)
        for figure in out.glob("*.png"):
            name = f"{path.name[:2]}_{figure.name}"
            shutil.copyfile(figure, HERE.parent / "figures" / name)
    return broken_claims(notebook)


if __name__ == "__main__":
    broken = []
    for path in NOTEBOOKS:
        if path.name.startswith(tuple(sys.argv[1:] or [""])):
            started = time.monotonic()
            print(path.name, end=" ", flush=True)
            broken += [f"{path.name}: {sentence}" for sentence in refresh(path)]
            print(f"{time.monotonic() - started:.0f} s")
    sys.exit("\n".join(broken) or None)
