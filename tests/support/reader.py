"""Copies a notebook with its cells in the order in which a learner runs them, for papermill to execute.

Every cell runs twice. One tagged `interrupt` is first started and interrupted after three seconds, or with
`interrupt-N` after N. One tagged `costly` runs to its end only once.

An interrupt may leave no trainer running. If the next cell needs the interrupted one, it must refuse in one sentence.
"""

import inspect
from itertools import pairwise

import nbformat
from nbformat.v4 import new_code_cell


def interrupt_next_cell(seconds):
    """Runs in the kernel. Returns a function to call after that cell."""
    import os
    import signal
    import threading

    import psutil
    from IPython import get_ipython

    shell, interrupted, errors = get_ipython(), threading.Event(), []

    def interrupt():
        interrupted.set()
        os.killpg(os.getpid(), signal.SIGINT)  # as Jupyter does: the kernel leads a process group of its own

    def start(_):
        shell.events.unregister("pre_run_cell", start)
        timer.start()

    def note(_shell, kind, error, *_, **__):
        errors.append(error)
        print("ended by", kind.__name__)

    def finish(refusals):
        timer.cancel()
        shell.set_custom_exc((), None)
        assert interrupted.is_set(), "the cell above ended before it could be interrupted"
        children = [child for child in psutil.Process().children(True) if child.status() != psutil.STATUS_ZOMBIE]
        commands = [" ".join(child.cmdline()) for child in children]
        assert not [command for command in commands if "train.py" in command or "train.script" in command]
        assert [str(error).endswith("finish first.") for error in errors[1:]] == [True] * refusals, errors

    timer = threading.Timer(seconds, interrupt)
    shell.events.register("pre_run_cell", start)
    # papermill fails on any cell that shows a traceback, whatever its tags.
    shell.set_custom_exc((BaseException,), note)
    return finish


def _tags(cell):
    return cell.metadata.get("tags", [])


def _repeated(cell, following):
    if "parameters" in _tags(cell):  # a second one would undo papermill's values
        yield new_code_cell(cell.source, metadata={"tags": ["parameters"]})
        return
    for tag in _tags(cell):
        if tag.startswith("interrupt"):
            seconds = float(tag.partition("-")[2] or 3)
            yield new_code_cell(f"{inspect.getsource(interrupt_next_cell)}\n_finish = interrupt_next_cell({seconds})")
            yield new_code_cell(cell.source, metadata={"tags": ["raises-exception"]})
            refuses = following is not None and following.source.startswith("require_finished(")
            if refuses:
                yield new_code_cell(following.source, metadata={"tags": ["raises-exception"]})
            yield new_code_cell(f"_finish(refusals={int(refuses)})")
    for _ in range(1 if "costly" in _tags(cell) else 2):
        yield new_code_cell(cell.source)


def as_a_learner_runs_it(path, then=()):
    """`then` holds pairs of code and a tag. At the end the code, a reader's edit, runs; then the cells with the tag."""
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [copy for pair in pairwise([*cells, None]) for copy in _repeated(*pair)]
    for edit, tag in zip(then[::2], then[1::2], strict=True):
        again = [cell.source for cell in cells if tag in _tags(cell)]
        notebook.cells += map(new_code_cell, [edit, *again])
    return notebook
