"""Ends a run's process groups once its launcher is gone, and removes the temporary folders in its arguments.

The launcher runs this file and writes `+GROUP` or `-GROUP` lines to it. Even `kill -9` closes that pipe.
"""

import contextlib
import os
import shutil
import signal
import sys

if __name__ == "__main__":
    groups = set()
    for line in sys.stdin:
        if (group := int(line)) > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    for folder in sys.argv[1:]:
        shutil.rmtree(folder, ignore_errors=True)
