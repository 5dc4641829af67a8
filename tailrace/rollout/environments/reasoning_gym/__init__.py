"""reasoning-gym's tasks as data, and their graders as the reward."""
