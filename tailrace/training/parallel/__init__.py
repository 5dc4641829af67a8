"""Training on several ranks: their mesh, and the model's shards."""
