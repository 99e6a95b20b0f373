"""The content-addressed cache: its entries, the code fingerprints in its keys, and pruning."""
