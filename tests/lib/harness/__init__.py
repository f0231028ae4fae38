"""Fake replicas and gateways around the real proxy. To test a copy of `lib`, put its import name in PACKAGE."""

import sys
from importlib import import_module

PACKAGE = "lorasync"

# The tests' imports keep the first name, and get the copy's modules.
import_module(f"{PACKAGE}.proxy.command")
for name, module in list(sys.modules.items()):
    if name == PACKAGE or name.startswith(f"{PACKAGE}."):
        sys.modules["lorasync" + name.removeprefix(PACKAGE)] = module
