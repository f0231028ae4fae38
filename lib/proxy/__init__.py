"""One address for many vLLM replicas. Imports only `sync` from beside it, and never torch."""

import sys

from . import records, watch
from .app import Proxy
from .config import ProxyConfig
from .router import Decision, Router, block_hashes

__all__ = ["Decision", "Proxy", "ProxyConfig", "Router", "block_hashes"]

# Earlier names, kept as in ../sync/__init__.py.
losses = sys.modules[f"{__name__}.losses"] = records
pool = sys.modules[f"{__name__}.pool"] = watch
