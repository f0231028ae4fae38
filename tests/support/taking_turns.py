"""`lorasync` with no generation while the trainer trains, and no training while the replicas generate.

It starts itself in the trainer's place, where it allows one step's rollouts at a time.
"""

import runpy
import sys
from unittest import mock

from lorakit.launch import services
from lorasync.cli import main


def only_this_steps(self, still_wanted):
    self._pace.limit = self._taken + still_wanted


def module(name, usual=services.module):
    return [sys.executable, "-P", __file__] if name == "train.script" else usual(name)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        with mock.patch.object(services, "module", module):
            sys.exit(main(sys.argv[1:]))
    with mock.patch("lorakit.train.pacing.Allowance._allow", only_this_steps):
        runpy.run_module("lorakit.train.script", run_name="__main__")
