"""Loads and inspects networks, and wraps them in the `Classifier` that plugins receive."""
