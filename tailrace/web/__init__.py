"""The HTTP app and the dashboard, for one run or for the daemon."""
