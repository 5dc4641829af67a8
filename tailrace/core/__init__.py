"""Records, the recipe, errors and metric definitions. Loads without torch."""
