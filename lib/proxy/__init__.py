"""One address for many vLLM replicas. Imports only `sync` from beside it, and never torch."""

from .app import Proxy
from .config import ProxyConfig
from .router import Decision, Router, block_hashes

__all__ = ["Decision", "Proxy", "ProxyConfig", "Router", "block_hashes"]
