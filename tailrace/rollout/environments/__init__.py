"""Environments that were written for other systems, each behind an adapter that loads on use."""
