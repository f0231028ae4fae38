"""Seconds from the command to the first optimiser step: `lorasync run laptop` beside TRL's synchronous trainer."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from support import ROOT
from support.results import save

ROUNDS = 5
COMMANDS = {
    "synchronous": lambda out: [ROOT / "tests/support/synchronous.py", out, "60", "0"],
    "laptop": lambda out: ["-m", "lorasync", "run", "laptop", "--out", out],
}


def first_step_s(arguments):
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        with subprocess.Popen([sys.executable, *arguments(out)], stdout=subprocess.PIPE, text=True) as command:
            next(line for line in command.stdout if line.startswith("step"))
            seconds = time.monotonic() - started
            command.terminate()
    return round(seconds, 2)


if __name__ == "__main__":
    rounds = [{name: first_step_s(command) for name, command in COMMANDS.items()} for _ in range(ROUNDS)]
    medians = {name: median(each[name] for each in rounds) for name in COMMANDS}
    print(rounds, medians)
    save("start-up", {"median_s": medians, "rounds": rounds})
