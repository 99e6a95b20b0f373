"""Synthetic image datasets for the tests and the benchmarks."""

import numpy as np


def make_dataset(image_count, seed, shape=(3, 10, 12), class_count=3):
    """Return `image_count` uint8 NHWC images and their labels. Each image is its class's pattern plus noise.

    `shape` is (channels, height, width). `seed` determines the labels and noise, but not the patterns.
    """
    patterns = np.random.default_rng(99).normal(size=(class_count, *shape))
    generator = np.random.default_rng(seed)
    labels = generator.integers(class_count, size=image_count)
    images = 128 + 9 * patterns[labels] + 28 * generator.normal(size=(image_count, *shape))
    return images.clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1), labels
