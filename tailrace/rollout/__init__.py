"""The rollout worker: data, episodes, rewards and evaluation."""
