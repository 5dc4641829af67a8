"""Scheduling decisions on plain data: no socket, thread, clock or tensor."""
