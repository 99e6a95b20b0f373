"""Perceptual digests of images, and a search for re-encoded copies by their digests."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .raw_dataset import Pixels

Digests = NDArray[np.uint8]
"""One row per image: an 8x8 luma thumbnail and the mean of each color channel."""

_SIDE = 8
_CHUNK_BYTES = 1 << 18
"""The size of the pixels that are converted to float32 at once."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_MAX_CONTRAST_RATIO = 0.35
"""The maximum distance of a copy, relative to the standard deviation of its thumbnail."""
_MAX_MUTUAL_CONTRAST_RATIO = 0.15
"""The same within the searched set, whose images may resemble each other more than any reference."""
_MAX_CONTRAST_RATIO_WITHOUT_REFERENCE = 0.08
_MAX_NEIGHBOR_RATIO = 0.3
"""The maximum distance of a copy, relative to the distance of its `_NEIGHBOR_RANK`-th nearest reference."""
_NEIGHBOR_RANK = 4
_MAX_LOCAL_DIFFERENCE = 4
"""A copy's maximum difference in any value of its digest. A small object on a shared background exceeds it."""
_ROUNDING_DISTANCE = 0.3
"""The root mean square error that rounding adds to a digest."""
_TREE_COUNT, _LEAF_SIZE = 6, 1024


def compute_digests(images: Pixels) -> Digests:
    """Return the perceptual digests of the NCHW `images`. Compression and resampling barely change them."""
    chunks = np.array_split(images, max(1, min(len(images), images.size // _CHUNK_BYTES)))
    return np.concatenate([_compute_chunk_digests(chunk) for chunk in chunks])


def _compute_chunk_digests(images: Pixels) -> Digests:
    values = images.astype(np.float32)
    _, channels, height, width = images.shape
    luma = np.einsum("nchw,c->nhw", values, _LUMA_WEIGHTS) if channels == 3 else values.mean(axis=1)
    thumbnails = _build_resampling_matrix(height) @ luma @ _build_resampling_matrix(width).T
    digests = np.hstack([thumbnails.reshape(len(images), _SIDE**2), values.mean(axis=(2, 3))])
    return digests.round().astype(np.uint8)


def _build_resampling_matrix(length: int) -> NDArray[np.float32]:
    """Return the matrix that resamples `length` pixels to `_SIDE` with an antialiasing triangle filter."""
    offsets = (np.arange(_SIDE)[:, None] + 0.5) / _SIDE - (np.arange(length) + 0.5) / length
    weights = np.maximum(1 - np.abs(offsets) * min(_SIDE, length), 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def find_copies(digests: Digests, references: Digests) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return two masks of `digests`: the copies of one of `references`, and the copies of a previous row.

    A copy is close to its original relative both to its own contrast and to the distance of other references
    (the ratio test of Lowe, 2004). The second condition retains distinct images in a dense cluster.
    """
    references = np.unique(references, axis=0)
    points = np.concatenate([references, digests]).astype(np.float32)
    reference_squares, previous_squares, neighbor_squares = np.full((3, len(digests)), np.inf)
    generator = np.random.default_rng(0)
    for _ in range(_TREE_COUNT if len(points) > _LEAF_SIZE else 1):
        for leaf in _iter_leaves(points, generator):
            reference_count = int(np.searchsorted(leaf, len(references)))
            rows = leaf[reference_count:] - len(references)
            squares = _compute_squared_distances(points[leaf[reference_count:]], points[leaf])
            to_references, to_rows = np.hsplit(squares, [reference_count])
            to_previous = np.where(np.tri(len(rows), k=-1, dtype=bool), to_rows, np.inf)
            references_in_leaf, queries = np.split(points[leaf], [reference_count])
            np.minimum.at(
                reference_squares, rows, _find_nearest_squares(queries, references_in_leaf, to_references)
            )
            np.minimum.at(previous_squares, rows, _find_nearest_squares(queries, queries, to_previous))
            if reference_count >= _NEIGHBOR_RANK:
                neighbors = np.partition(to_references, _NEIGHBOR_RANK - 1)[:, _NEIGHBOR_RANK - 1]
                np.minimum.at(neighbor_squares, rows, neighbors)
    contrast = digests[:, : _SIDE**2].std(axis=1)
    max_distances = np.where(
        np.isfinite(neighbor_squares),
        np.minimum(_MAX_CONTRAST_RATIO * contrast, _MAX_NEIGHBOR_RATIO * np.sqrt(neighbor_squares)),
        _MAX_CONTRAST_RATIO_WITHOUT_REFERENCE * contrast,
    )
    max_mutual_distances = np.minimum(max_distances, _MAX_MUTUAL_CONTRAST_RATIO * contrast)
    return (
        reference_squares + _ROUNDING_DISTANCE**2 < max_distances**2,
        previous_squares + _ROUNDING_DISTANCE**2 < max_mutual_distances**2,
    )


def _find_nearest_squares(
    queries: NDArray[np.float32], candidates: NDArray[np.float32], squares: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Return the minimum of each row of `squares`, or infinity if that candidate differs locally."""
    if not squares.size:
        return np.full(len(queries), np.inf)
    differences = np.abs(queries - candidates[squares.argmin(axis=1)]).max(axis=1)
    return np.where(differences <= _MAX_LOCAL_DIFFERENCE, squares.min(axis=1), np.inf)


def _compute_squared_distances(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the mean squared difference of each row of `first` from each row of `second`.

    The sums are integers below 2**24, so float32 computes them exactly on every machine.
    """
    sums = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return sums / np.float32(first.shape[1])


def _iter_leaves(points: NDArray[np.float32], generator: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    """Yield the sorted row indices of each leaf of a random projection tree over `points`.

    Comparing only within leaves makes the number of comparisons linear in the number of points.
    """
    stack = [np.arange(len(points))]
    while stack:
        indices = stack.pop()
        if len(indices) <= _LEAF_SIZE:
            yield np.sort(indices)
        else:
            first, second = points[generator.choice(indices, 2, replace=False)]
            stack += np.array_split(indices[np.argsort(points[indices] @ (first - second), kind="stable")], 2)
