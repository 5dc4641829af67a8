"""Rewards: the built-in ones, users' functions in several systems' styles, and their sum."""

from tailrace.rollout.rewards.builtin import math_score

__all__ = ["math_score"]
