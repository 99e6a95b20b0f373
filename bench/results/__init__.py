"""Metrics computed from per-image scores, and the run directory that stores them."""
