"""`tailrace plan`: simulating a run to choose the split of GPUs and the bound."""
