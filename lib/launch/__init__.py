"""Recipes, plans and the backends that start them."""

from .api import plan, run
from .local import replicas, start
from .recipe import Recipe, load_recipe

__all__ = ["Recipe", "load_recipe", "plan", "replicas", "run", "start"]
