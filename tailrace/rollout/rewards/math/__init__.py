"""The `math` reward: finding a text's final answer, reading its LaTeX, and comparing values."""
