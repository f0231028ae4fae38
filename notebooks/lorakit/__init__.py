"""Everything around the sync and the proxy: recipes, the launcher, the trainer, tasks, the engine and analysis."""

from lorasync import __version__ as __version__
