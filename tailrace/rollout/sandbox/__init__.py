"""Running code that the model wrote, without the network or the user's files."""
