"""Moving weights: stage, send, verify, switch, acknowledge."""
