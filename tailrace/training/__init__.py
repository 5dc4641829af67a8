"""The trainer: packing, losses, advantages and exports."""
