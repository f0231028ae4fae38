"""The trainer, its data and its reward. The only part that touches TRL's internals."""
