"""Runs the notebooks in order with papermill. Their outputs are kept in place, and their figures in figures/."""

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
    quiet = {"progress_bar": False, "extra_arguments": ["--IPKernelApp.log_level=CRITICAL"]}
    return papermill.execute_notebook(
        notebook, result, parameters, kernel_name="python3", cwd=HERE, execution_timeout=1800, **quiet
    )


def tidy(notebook: Any) -> Any:
    """Drop what belongs to one execution: its parameters, paths and timings."""
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {key: value for key, value in cell.metadata.items() if key in ("tags", "jupyter") and value}
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        for holder in (cell, *(output for output in cell.outputs if "execution_count" in output)):
            holder.execution_count = count
    return notebook


if __name__ == "__main__":
    for path in NOTEBOOKS:
        if path.name.startswith(tuple(sys.argv[1:] or [""])):  # `run_all.py 03 05` runs only those
            started = time.monotonic()
            print(path.name, end=" ", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                out = Path(folder, "out")
                nbformat.write(tidy(execute(path, Path(folder, path.name), OUT_DIR=str(out))), path)
                for figure in out.glob("*.png"):
                    shutil.copyfile(figure, HERE.parent / "figures" / f"{path.name[:2]}_{figure.name}")
            print(f"{time.monotonic() - started:.0f} s")
