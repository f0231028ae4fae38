"""A small inference server that speaks the part of vLLM's API that TRL and the proxy use."""
