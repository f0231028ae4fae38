"""Runs a notebook as a learner does, with every cell run twice: reader.py NOTEBOOK RESULT PARAMETERS_AS_JSON.

A cell tagged `interrupt` is first started and interrupted. One tagged `costly` runs to its end only once.
"""

import asyncio
import copy
import json
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

INTERRUPT_AFTER_S = 3


def repeated(cells):
    for cell in cells:
        tags = cell.metadata.get("tags", [])
        if "interrupt" in tags:
            doomed = copy.deepcopy(cell)
            doomed.metadata.tags = ["interrupted", "raises-exception"]
            yield doomed
        for _ in range(1 if "costly" in tags else 2):
            yield copy.deepcopy(cell)


async def read(path, result, parameters):
    notebook = parameterize_notebook(load_notebook_node(str(path)), parameters)
    notebook.cells = list(repeated(cell for cell in notebook.cells if cell.cell_type == "code"))
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.outputs = str(number), []
    client = NotebookClient(notebook, timeout=900, kernel_name="python3", resources={"metadata": {"path": path.parent}})
    try:
        async with client.async_setup_kernel():
            for number, cell in enumerate(notebook.cells):
                running = asyncio.ensure_future(client.async_execute_cell(cell, number))
                if "interrupted" in cell.metadata.get("tags", []):
                    await asyncio.wait([running], timeout=INTERRUPT_AFTER_S)
                    assert not running.done(), f"this cell ended before it could be interrupted:\n{cell.source}"
                    await client.km.interrupt_kernel()
                await running
    finally:
        nbformat.write(notebook, result)


if __name__ == "__main__":
    asyncio.run(read(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])))
