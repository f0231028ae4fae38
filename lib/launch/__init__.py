"""Recipes, plans and the backends that start them."""
