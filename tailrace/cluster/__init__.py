"""Checking a recipe, then starting, watching and ending its roles."""
