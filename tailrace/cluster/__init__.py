"""Running a plan: launching and supervising its roles, resuming, scaling and the audit."""
