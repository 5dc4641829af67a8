"""The fast path: many sequences in one row of tokens, with the layers that mix tokens replaced."""
