"""Re-encoded copies are dropped from the held-out images, and distinct images are retained."""

import io

import numpy as np
import pytest
from PIL import Image

from bench.core.file_io import TENSORS_FILE, read_json, read_tensors
from bench.data import arrays, near_duplicates
from bench.data.dataset_splits import SPLIT_NAMES, split_dataset
from bench.data.resolver import resolve_dataset
from bench.data.transforms import ImageFormat


def compress_image(image, quality):
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def test_split_drops_reencoded_copies_and_no_distinct_digit(tmp_path):
    digits = np.concatenate([images[:, 0] for images, _ in arrays.read_embedded().train])
    training, distinct = np.split(np.random.default_rng(0).permutation(digits), [3500])
    copies = [compress_image(image, quality) for quality in (100, 90) for image in training[:30]]
    test = np.concatenate([distinct, copies])
    labels = {"y_train": np.arange(len(training)) % 2, "y_test": np.arange(len(test)) % 2}
    np.savez(tmp_path / "data.npz", x_train=training, x_test=test, **labels)
    (directory := tmp_path / "splits").mkdir()
    split_dataset(resolve_dataset(str(tmp_path / "data.npz"), tmp_path), ImageFormat(), directory)
    tensors = read_tensors(directory / TENSORS_FILE)
    retained_ids = sorted(index for name in SPLIT_NAMES[1:] for index in tensors[f"{name}.ids"].tolist())
    assert retained_ids == list(range(len(distinct)))
    assert read_json(directory / "data.json")["duplicate_count"] == len(copies)


@pytest.mark.parametrize("patch_side", [2, 8])
def test_distinct_images_with_common_background_are_not_copies(patch_side):
    generator = np.random.default_rng(0)
    images = np.tile(np.linspace(0, 255, 32).astype(np.uint8), (400, 3, 32, 1))
    images[:, :, :patch_side, :patch_side] = generator.integers(256, size=(400, 3, patch_side, patch_side))
    digests = near_duplicates.compute_digests(images)
    assert not np.any(near_duplicates.find_copies(digests[:100], digests[100:]))


def test_small_object_on_repeated_backgrounds_is_not_a_copy_but_resized_image_is():
    generator = np.random.default_rng(0)
    patterns = generator.integers(64, 192, (200, 6, 6), dtype=np.uint8)
    backgrounds = np.stack([Image.fromarray(pattern).resize((64, 64)) for pattern in patterns])
    with_objects = backgrounds.copy()
    with_objects[:, 20:25, 30:35] = 255
    resized = np.stack([Image.fromarray(image).resize((40, 40)).resize((64, 64)) for image in backgrounds])
    references, *queries = (
        near_duplicates.compute_digests(x[:, None]) for x in (backgrounds, with_objects, resized)
    )
    assert [near_duplicates.find_copies(digests, references)[0].mean() for digests in queries] == [0, 1]


def test_comparison_count_is_linear(monkeypatch):
    counts, compute_distances = [], near_duplicates._compute_squared_distances

    def count_comparisons(first, second):
        counts[-1] += len(first) * len(second)
        return compute_distances(first, second)

    monkeypatch.setattr(near_duplicates, "_compute_squared_distances", count_comparisons)
    for image_count in (2000, 8000):
        counts.append(0)
        digests = np.random.default_rng(0).integers(256, size=(image_count, 65), dtype=np.uint8)
        near_duplicates.find_copies(digests[:500], digests[500:])
    assert counts[1] < 1.5 * counts[0]
