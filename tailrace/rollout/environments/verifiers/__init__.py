"""`agent.verifiers`: tasksets and environments of the package verifiers."""
