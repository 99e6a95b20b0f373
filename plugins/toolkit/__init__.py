"""Networks, optimizers and search algorithms that the plugins share."""
