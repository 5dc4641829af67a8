"""Reads users' datasets as prompts with their answers, without importing torch."""
