"""Runs a notebook as a learner does: reader.py NOTEBOOK RESULT PARAMETERS_AS_JSON [CODE TAG].

Every cell runs twice. One tagged `interrupt` is first started and interrupted after three seconds, or with
`interrupt-N` after N. One tagged `costly` runs to its end only once. At the end, in the same kernel, CODE stands for
a reader's edit, and the cells with TAG run once more.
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


def repeated(cells):
    for cell in cells:
        for tag in cell.metadata.tags:
            if tag.startswith("interrupt"):
                doomed = copy.deepcopy(cell)
                doomed.metadata.update(tags=["raises-exception"], interrupt_s=float(tag.partition("-")[2] or 3))
                yield doomed
        for _ in range(1 if "costly" in cell.metadata.tags else 2):
            yield copy.deepcopy(cell)


async def read(path, result, parameters, edit=None, tag=None):
    notebook = parameterize_notebook(load_notebook_node(str(path)), parameters)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = list(repeated(cells))
    if edit:
        notebook.cells += [nbformat.v4.new_code_cell(edit), *(cell for cell in cells if tag in cell.metadata.tags)]
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.outputs = str(number), []
    client = NotebookClient(notebook, timeout=900, kernel_name="python3", resources={"metadata": {"path": path.parent}})
    try:
        async with client.async_setup_kernel():
            for number, cell in enumerate(notebook.cells):
                running = asyncio.ensure_future(client.async_execute_cell(cell, number))
                if "interrupt_s" in cell.metadata:
                    await asyncio.wait([running], timeout=cell.metadata.interrupt_s)
                    assert not running.done(), f"this cell ended before it could be interrupted:\n{cell.source}"
                    await client.km.interrupt_kernel()
                await running
    finally:
        nbformat.write(notebook, result)


if __name__ == "__main__":
    asyncio.run(read(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), *sys.argv[4:]))
