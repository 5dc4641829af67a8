"""The suite that every engine must pass: see `Conformance` in `suite`."""
