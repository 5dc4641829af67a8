"""Finding out how a model writes tool calls, from what its chat template renders."""
