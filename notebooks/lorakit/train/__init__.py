"""The trainer. The only part that touches TRL's internals."""

import os

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # its warning is about upgrades, and TRL is pinned
