"""Errors, names, seeds, hashing, safe file writes, precision, progress and the threat model."""
