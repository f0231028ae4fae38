"""The trainer. The only part that touches TRL's internals."""
