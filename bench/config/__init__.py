"""Suites, and the plans that resolve a suite's labels to configured plugins."""
