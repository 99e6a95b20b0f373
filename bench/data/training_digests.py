"""Records hashes of the images that methods are fitted on, so that a guard's recalibration can exclude them.

Guards are shared, so the hashes are cryptographic: a perceptual digest would reveal the image.
"""

import hashlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.file_io import write_tensors
from ..core.threat import to_uint8
from .dataset_splits import DatasetSplits
from .raw_dataset import Pixels

TRAINING_DIGESTS_FILE = "training-digests.safetensors"
_MAX_DIGEST_COUNT = 2**16


def hash_images(images: Pixels) -> NDArray[np.int64]:
    """Return the first 64 bits of the SHA-256 of each of the NCHW `images`."""
    return np.frombuffer(b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images), "<i8")


def write_training_digests(data: DatasetSplits, directory: Path) -> None:
    """Write `TRAINING_DIGESTS_FILE` for the training and tuning images of `data` to `directory`.

    It holds `digests` of a random sample of bounded size, and the fraction `coverage` of images in the sample.
    """
    coverage = min(1.0, _MAX_DIGEST_COUNT / (len(data.training) + len(data.tuning)))
    digests = [
        hash_images(to_uint8(images).cpu().numpy())
        for split in (data.training, data.tuning)
        for images, _ in split[: round(coverage * len(split))].batches()
    ]
    tensors = {"digests": torch.from_numpy(np.concatenate(digests)), "coverage": torch.tensor(coverage)}
    write_tensors(directory / TRAINING_DIGESTS_FILE, tensors)
