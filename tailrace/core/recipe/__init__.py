"""Recipes: their keys, and reading and checking them."""
