"""What runs are compared with: the built-in suites, published figures and reference results."""
