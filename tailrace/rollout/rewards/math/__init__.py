"""The `math` reward: extracts a text's final answer, normalizes it and compares its value."""
