"""Showing a run: the terminal, Prometheus, loggers and the trace."""
