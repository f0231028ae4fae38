"""The kit's commands as a program: signals, errors and exit codes."""

import gc
import signal
import sys

from .errors import InputError, RunError, Stopped, _printable


def main(argv: list[str]) -> int:
    gc.set_threshold(100_000)  # at the usual 700, collecting takes a third of the time to import transformers
    from .launch.commands import parser

    args = parser().parse_args(argv)
    # Not SIGHUP: a closed terminal leaves a run on Jobs going, and the reaper ends one on this machine.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    try:
        args.command(args)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return 130
    except (InputError, RunError, OSError) as error:
        print(_printable(f"error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
