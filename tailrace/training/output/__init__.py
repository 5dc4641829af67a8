"""What leaves the trainer: staged weights, checkpoints and exports."""
