"""What trainer, engines and workers share about a `transformers` model."""
