"""Tests of the ImageFolder reader on irregular directories, and of hub models and in-memory models."""

import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import MODEL, invoke_cli, save_image_folder
from PIL import Image
from safetensors.torch import save_file
from synthetic_data import make_dataset
from torch.utils.data import DataLoader, TensorDataset
lazy from torchvision.models import get_model

import bench
from bench import runner
from bench.data.dataset_splits import SPLIT_NAMES
from bench.models.preprocessing import ModelAdapter
from bench.pipeline.sample_selection import open_dataset


def load_splits(root, **arguments):
    experiment = runner.prepare_experiment(data=root, cache=root.parent / "cache", **arguments)
    return open_dataset(experiment.execution_context, experiment.get_inputs())


def read_contents(splits):
    return splits.class_names, [
        [tensor.tolist() for tensor in getattr(splits, name).load()] for name in SPLIT_NAMES
    ]


@pytest.fixture
def grayscale_directory(tmp_path):
    images, labels = make_dataset(60, 0, (1, 6, 8))
    return save_image_folder(tmp_path / "clean", images[..., 0], labels, ["a cat", "café", "train"])


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path.with_suffix(".png"), exif=exif)


IMAGE_WRITERS = {
    "upper case": lambda image, path: image.save(path.with_suffix(".PNG")),
    "palette": lambda image, path: image.convert("P").save(path.with_suffix(".gif")),
    "RGB": lambda image, path: image.convert("RGB").save(path.with_suffix(".bmp")),
    "RGBA": lambda image, path: image.convert("RGBA").save(path),
    "CMYK": lambda image, path: image.convert("CMYK").save(path.with_suffix(".tif")),
    "16 bits": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
    "floats": lambda image, path: Image.fromarray(np.asarray(image) / np.float32(255)).save(
        path.with_suffix(".tiff")
    ),
    "EXIF": save_with_exif_rotation,
}


@pytest.mark.parametrize("encoding", IMAGE_WRITERS)
def test_image_encodings_decode_to_same_dataset(grayscale_directory, encoding):
    modified_directory = shutil.copytree(grayscale_directory, grayscale_directory.with_name("modified"))
    for path in sorted(modified_directory.rglob("*.png"))[:: 1 if encoding == "EXIF" else 3]:
        with Image.open(path) as image:
            image.load()
        path.unlink()
        IMAGE_WRITERS[encoding](image, path)
    assert read_contents(load_splits(modified_directory)) == read_contents(load_splits(grayscale_directory))


def test_metadata_files_and_nfd_names_do_not_change_dataset(grayscale_directory):
    modified_directory = shutil.copytree(grayscale_directory, grayscale_directory.with_name("modified"))
    (modified_directory / "café").rename(modified_directory / unicodedata.normalize("NFD", "café"))
    for name in (
        ".DS_Store",
        "a cat/._000.png",
        "a cat/Thumbs.db",
        "README.txt",
        ".ipynb_checkpoints/x.png",
        "train/.ipynb_checkpoints/x.png",
        "__MACOSX/a cat/._000.png",
    ):
        (modified_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (modified_directory / name).write_text("not an image")
    assert read_contents(load_splits(modified_directory)) == read_contents(load_splits(grayscale_directory))


def test_mixed_sizes_are_resized_to_most_common_or_requested_size(grayscale_directory):
    Image.new("L", (40, 20), 77).save(grayscale_directory / "a cat" / "large.png")
    assert load_splits(grayscale_directory).task.shape == (1, 6, 8)
    splits = load_splits(grayscale_directory, size=4)
    images = torch.cat([getattr(splits, name).load()[0] for name in SPLIT_NAMES])
    assert images.shape == (61, 1, 4, 4)
    assert ((images * 255).round() == 77).flatten(1).all(dim=1).sum() == 1


def test_train_and_test_directories_become_separate_splits(tmp_path):
    for split, seed in (("Train", 0), ("val", 1)):
        save_image_folder(tmp_path / "data" / split, *make_dataset(30 + 10 * seed, seed), "xyz")
    splits = load_splits(tmp_path / "data")
    assert (splits.has_test, len(splits.training), len(splits.evaluation)) == (True, 30, 28)
    (tmp_path / "data/val/z").rename(tmp_path / "data/val/w")
    with pytest.raises(bench.InputError, match=r"class w is in .*val but not in"):
        load_splits(tmp_path / "data")


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (
            lambda root: (root / "a cat/bad.jpg").write_text("text"),
            r"bad.jpg is not a readable image: unrecognized image format",
        ),
        (
            lambda root: (root / "a cat/truncated.png").write_bytes(
                next(root.rglob("0*.png")).read_bytes()[:60]
            ),
            r"truncated.png is not a readable",
        ),
        (lambda root: (root / "empty").mkdir(), r"empty contains no images"),
        (
            lambda root: Image.new("L", (2, 2)).save(root / "unlabeled.png"),
            r"unlabeled.png is outside the class directories",
        ),
        (
            lambda root: Image.new("1", (10_000, 10_000)).save(root / "train/huge.png"),
            r"huge.png exceeds the limit of 89,478,485",
        ),
    ],
)
def test_invalid_directory_error_names_file_and_cause(grayscale_directory, corrupt_directory, message):
    corrupt_directory(grayscale_directory)
    with pytest.raises(bench.InputError, match=message):
        load_splits(grayscale_directory)


def test_in_memory_model_and_dataset_match_file_based_scores(warm_cache_environment):
    arrays, network = (
        np.load(warm_cache_environment.input_directory / "data.npz"),
        warm_cache_environment.load_network().train(),
    )
    train, test = (
        TensorDataset(
            torch.from_numpy(arrays[f"x_{split}"]).permute(0, 3, 1, 2) / 255,
            torch.from_numpy(arrays[f"y_{split}"]),
        )
        for split in ("train", "test")
    )

    def compute_scores():
        return warm_cache_environment.run(model=network, data=(train, test), detectors=["kd"]).scores

    pd.testing.assert_frame_equal(
        original_scores := compute_scores(), warm_cache_environment.run(detectors=["kd"]).scores
    )
    assert network.training
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    network[1].eps = 0.01
    assert not compute_scores().equals(original_scores)
    with pytest.raises(bench.InputError, match=r"item 0 of the training Dataset .* already normalized"):
        warm_cache_environment.run(data=TensorDataset(train.tensors[0] - 0.5, train.tensors[1]))
    with pytest.raises(bench.InputError, match=r"the loader's \.dataset"):
        warm_cache_environment.run(data=DataLoader(train))


EXTRA_OUTPUTS_MODEL = f"""{MODEL}
class ExtraOutputsModel(nn.Sequential):
    def forward(self, images):
        logits = super().forward(images * 0.25 + 0.5)
        return torch.cat([logits[:, 2:], logits.new_full((len(logits), 5), 99.0), logits[:, :2]], dim=1)

def build_model():
    return ExtraOutputsModel(*net())
"""


def test_run_aborts_without_correct_normalization_and_outputs_options(warm_cache_environment):
    model_argv = [
        "--model",
        f"{warm_cache_environment.write_plugin(EXTRA_OUTPUTS_MODEL)}:build_model",
        "--detectors",
        "kd",
    ]
    assert "'0' names no output" in warm_cache_environment.invoke_cli(*model_argv).stderr
    initial_entries, aborted_result = (
        warm_cache_environment.list_cache_entries("attack"),
        warm_cache_environment.invoke_cli(*model_argv, "--outputs", "0,6,7"),
    )
    assert aborted_result.exit_code == 2
    assert all(
        phrase in aborted_result.stderr for phrase in ("chance is 33.3%", "--mean", "--outputs", "--weights")
    )
    assert warm_cache_environment.list_cache_entries("attack") == initial_entries
    assert (
        warm_cache_environment.invoke_cli(
            *model_argv, "--outputs", "6,7,0", "--mean", "0.5", "--std", "0.25,0.25,0.25"
        ).exit_code
        == 0
    )
    actual, expected = (
        pd.read_parquet(warm_cache_environment.temporary_directory / "out/scores.parquet"),
        warm_cache_environment.run(detectors=["kd"]).scores,
    )
    np.testing.assert_allclose(actual.score[:60], expected.score[:60], atol=1e-2)


def test_imagenet_classes_match_by_id_name_or_index():
    assert ModelAdapter().match_outputs(1000, ["n01443537", "Great_white_shark", "0207"]).outputs == [1, 2, 207]


@pytest.mark.parametrize("name", ["timm:test_vit", "timm:test_resnet", "torchvision:squeezenet1_1"])
def test_hub_model_loads_user_weights_and_exposes_feature_layers(cold_cache_environment, name):
    torch.manual_seed(0)
    hub, _, architecture = name.partition(":")
    network = (timm.create_model if hub == "timm" else get_model)(architecture, num_classes=3)
    save_file(network.state_dict(), cold_cache_environment.temporary_directory / "w.safetensors")
    np.savez(
        cold_cache_environment.temporary_directory / "small.npz",
        x=make_dataset(70, 0)[0],
        y=make_dataset(70, 0)[1],
    )
    arguments = {
        "model": name,
        "weights": cold_cache_environment.temporary_directory / "w.safetensors",
        "data": cold_cache_environment.temporary_directory / "small.npz",
    }
    size = None if architecture == "test_vit" else 48
    experiment = cold_cache_environment.run_experiment(
        detectors=["kd", "ada", "subset-scanning"], attacks=[], min_accuracy=0, size=size, **arguments
    )
    assert experiment.failures == []
    assert experiment.data.task.shape == (3, size or 160, size or 160)
    assert experiment.target_model.model_info.adapter.mean != [0]
    if architecture == "test_vit":
        assert list(experiment.fitted_plugins["detector", "ada"].load(torch.device("cpu")).mixtures) == [
            "blocks.2",
            "blocks.4",
            "penultimate",
        ]


def test_layers_are_listed_without_training_or_data(cold_cache_environment):
    output = invoke_cli(
        "layers",
        "--model",
        f"{cold_cache_environment.input_directory}/model.py:net",
        "--size",
        "10x12",
        "--cache",
        cold_cache_environment.cache,
    ).stdout
    assert ["first-conv", "8", "x", "10", "x", "12"] in [line.split() for line in output.splitlines()]
    assert not cold_cache_environment.cache.exists()
    assert (
        "layer3"
        in invoke_cli(
            "layers",
            "--data",
            cold_cache_environment.input_directory / "data.npz",
            "--cache",
            cold_cache_environment.cache,
        ).stdout
    )
    assert not cold_cache_environment.list_cache_entries("model")
