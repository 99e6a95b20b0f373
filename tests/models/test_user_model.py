"""Tests of the digests of users' models."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from bench.models.user_model import load_user_model


def make_large_tensor(value):
    return torch.zeros(5000).index_fill(0, torch.tensor(2500), value)


class OpaqueSettings:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "OpaqueSettings()"


def ignore_output(*arguments):
    pass


@pytest.mark.parametrize(
    "make_attribute",
    [
        lambda value: frozendict(table=make_large_tensor(value)),
        lambda value: SimpleNamespace(table=make_large_tensor(value).numpy()),
        lambda value: {value: "class"},
        lambda value: {(1, "1")[value - 1]: "class"},
        lambda value: {np.float32(value), "text", torch.float32},
        lambda value: partial(torch.roll, shifts=value),
        lambda value: OpaqueSettings((torch.relu, nn.functional.gelu)[value - 1]),
        lambda value: torch.fx.symbolic_trace(nn.Sequential(*[nn.ReLU()] * value)),
    ],
)
def test_digest_of_live_model_depends_on_attribute_content(make_attribute):
    digests = []
    for value in (1, 2, 1):
        network = nn.Identity()
        network.attribute = make_attribute(value)
        network.register_forward_hook(ignore_output)
        digests.append(load_user_model(network, None).digest)
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    "source", ["NAME = {0}\ndef net(): return getattr(nn, NAME)()", "def net(): return getattr(nn, {0})()"]
)
def test_digest_of_model_file_depends_on_files_that_it_reads(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    expression = "Path('activation.txt').read_text()"
    (tmp_path / "net.py").write_text(
        f"from pathlib import Path\nfrom torch import nn\n{source.format(expression)}"
    )
    digests = []
    for activation in ("ReLU", "Tanh", "ReLU"):
        (tmp_path / "activation.txt").write_text(activation)
        digests.append(load_user_model("net.py:net", None).digest)
    assert digests[0] == digests[2] != digests[1]
