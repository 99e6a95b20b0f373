"""Datasets: read once from their original location, then streamed from the cache in four splits."""
