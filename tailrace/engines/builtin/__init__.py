"""The built-in engine: continuous batching on the model classes of `transformers`."""
