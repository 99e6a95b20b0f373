"""The steps of a run. Each is a function of its inputs, and its result is stored in the cache."""
