"""The classifiers that a suite trains."""
