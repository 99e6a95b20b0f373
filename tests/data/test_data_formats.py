"""Tests of the npz, Parquet and named-dataset readers."""

import io
import json
import tracemalloc
import urllib.error

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from synthetic_data import make_dataset
from torchvision import datasets

from bench.cache.cache_store import CacheStore
from bench.core.errors import InputError
from bench.data.arrays import read_torchvision
from bench.data.dataset_splits import DatasetSplits, split_dataset
from bench.data.resolver import resolve_dataset
from bench.data.transforms import ImageFormat

(X_TRAIN, Y_TRAIN), (X_TEST, Y_TEST) = make_dataset(40, 0), make_dataset(30, 1)


def load_dataset(data, directory):
    reference = resolve_dataset(str(data), directory)
    entry = CacheStore(directory / "cache").put(
        "data",
        reference.digest,
        lambda staging_directory: split_dataset(reference, ImageFormat(), staging_directory),
    )
    return DatasetSplits.open(entry, torch.device("cpu"))


def write_npz(directory, transform_images=lambda x: x, transform_labels=lambda y: y, name="data.npz"):
    arrays = {
        "x_train": transform_images(X_TRAIN),
        "y_train": transform_labels(Y_TRAIN),
        "x_test": transform_images(X_TEST),
        "y_test": transform_labels(Y_TEST),
    }
    np.savez_compressed(directory / name, **arrays)
    return directory / name


def encode_png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_parquet(path, images, labels):
    metadata = {"info": {"features": {"label": {"names": ["0", "1", "2"], "_type": "ClassLabel"}}}}
    table = pa.table({"img": [{"bytes": image_bytes, "path": None} for image_bytes in images], "label": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), path)


def test_splits_preserve_labels_and_original_indices(tmp_path):
    splits = load_dataset(write_npz(tmp_path), tmp_path)
    for split, x, y in [(splits.training, X_TRAIN, Y_TRAIN), (splits.evaluation, X_TEST, Y_TEST)]:
        images, labels = split.load()
        assert torch.equal(images, torch.from_numpy(x[split.ids]).permute(0, 3, 1, 2) / 255)
        assert labels.tolist() == y[split.ids].tolist()


@pytest.mark.parametrize(
    "transforms",
    [
        {"transform_images": lambda x: x.transpose(0, 3, 1, 2)},
        {"transform_images": lambda x: x / 255},
        {"transform_images": lambda x: (x / 255).astype(np.float16)},
        {"transform_images": lambda x: x.astype(np.int64)},
        {"transform_images": np.asfortranarray},
        {"transform_labels": lambda y: y[:, None].astype(np.uint8)},
        {"transform_labels": lambda y: np.eye(3)[y]},
    ],
)
def test_npz_layouts_and_dtypes_produce_same_digest(tmp_path, transforms):
    assert (
        load_dataset(write_npz(tmp_path, name="other.npz", **transforms), tmp_path).digest
        == load_dataset(write_npz(tmp_path), tmp_path).digest
    )


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"transform_images": lambda x: (x - 128.0) / 30}, "x_train.*already normalized"),
        ({"transform_images": lambda x: x * 1.5}, "out of range"),
        ({"transform_images": lambda x: x * np.nan}, "contains NaN"),
        ({"transform_images": lambda x: x.reshape(len(x), -1)}, "expected NHW"),
        ({"transform_images": lambda x: x[1:]}, "39 images but 40 labels"),
        ({"transform_images": lambda x: x * 0}, "only 0 of the 30 held-out images differ"),
        ({"transform_images": lambda x: np.zeros((len(x), 2000, 2), np.uint8)}, "at most 1024 pixels"),
        ({"transform_labels": lambda y: y - 1}, "non-negative integer class indices"),
        ({"transform_labels": lambda y: y.astype(str)}, "non-negative integer class indices"),
        ({"transform_labels": lambda y: y.astype(object)}, "not a readable npz"),
        ({"transform_labels": lambda y: y * 0}, "2 to 10,000 classes"),
    ],
)
def test_invalid_npz_raises_input_error_with_cause(tmp_path, transforms, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_npz(tmp_path, **transforms), tmp_path)


def test_parquet_and_npz_produce_same_digest(tmp_path):
    (directory := tmp_path / "set" / "data").mkdir(parents=True)
    write_parquet(directory / "train-00000-of-00002.parquet", map(encode_png, X_TRAIN[:25]), Y_TRAIN[:25])
    write_parquet(directory / "train-00001-of-00002.parquet", map(encode_png, X_TRAIN[25:]), Y_TRAIN[25:])
    write_parquet(directory / "test-00000-of-00001.parquet", map(encode_png, X_TEST), Y_TEST)
    (directory / "._train-00000-of-00002.parquet").write_bytes(b"macOS metadata")
    assert load_dataset(directory.parent, tmp_path).digest == load_dataset(write_npz(tmp_path), tmp_path).digest


def test_corrupt_parquet_image_error_names_file_and_row(tmp_path):
    write_parquet(tmp_path / "all.parquet", [encode_png(X_TRAIN[0]), encode_png(X_TRAIN[1])[:60]], Y_TRAIN[:2])
    with pytest.raises(InputError, match=r"all\.parquet, row 1 is not a readable image"):
        load_dataset(tmp_path / "all.parquet", tmp_path)


def test_embedded_dataset_is_shuffled_mnist(tmp_path):
    splits = load_dataset("mnist-5k", tmp_path)
    assert (splits.task.shape, len(splits.training), len(splits.evaluation)) == ((1, 28, 28), 3500, 1050)
    assert len(splits.tuning.labels.unique()) == len(splits.training[:100].labels.unique()) == 10
    assert float(splits.training.load()[0].mean()) == pytest.approx(0.1307, abs=0.003)


@pytest.mark.parametrize(
    ("name", "class_name"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST"), ("cifar10", "CIFAR10")]
)
def test_download_failure_error_suggests_data_path(tmp_path, monkeypatch, name, class_name):
    def fail_download(self):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(getattr(datasets, class_name), "download", fail_download)
    with pytest.raises(InputError, match="pass --data PATH"):
        load_dataset(name, tmp_path)


def test_named_mnist_reads_torchvision_download_directory(tmp_path):
    (raw_directory := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for prefix, x, y in [("train", X_TRAIN, Y_TRAIN), ("t10k", X_TEST, Y_TEST)]:
        for name, array in [("images-idx3", x[..., 0]), ("labels-idx1", y.astype(np.uint8))]:
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (raw_directory / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    splits = load_dataset("mnist", tmp_path)
    assert torch.equal(
        splits.training.load()[0][:, 0], torch.from_numpy(X_TRAIN[splits.training.ids, ..., 0]) / 255
    )
    assert splits.class_names[1] == "1 - one"
    (raw_directory / "t10k-images-idx3-ubyte").write_bytes(b"")
    with pytest.raises(InputError, match="download is incomplete"):
        read_torchvision("mnist", tmp_path)


def test_streaming_keeps_peak_memory_below_quarter_of_dataset_size(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(1500, 128, 128, 3), dtype=np.uint8)
    np.savez(tmp_path / "large.npz", x=images, y=np.arange(1500) % 2)
    tracemalloc.start()
    image_count = sum(
        len(labels) for _, labels in load_dataset(tmp_path / "large.npz", tmp_path).training.batches(seed=0)
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert image_count == 1050
    assert peak_bytes < images.nbytes / 4


@pytest.mark.parametrize("shape", [(40, 0, 12, 3), (40, 3, 10, 0), (40, 0, 0), (40, 10, 12, 0), (0, 10, 12, 3)])
def test_npz_with_empty_dimension_raises_input_error(tmp_path, shape):
    np.savez(tmp_path / "data.npz", x=np.zeros(shape, np.uint8), y=Y_TRAIN[: shape[0]])
    with pytest.raises(InputError, match=r"no pixels|no images|1 or 3 channels"):
        load_dataset(tmp_path / "data.npz", tmp_path)
