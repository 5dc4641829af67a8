"""From a recipe to a plan: checks, the placement on devices, and memory."""
