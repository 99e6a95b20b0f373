"""Seeds derived from names, so that a method's results are independent of the other methods in the run."""

import hashlib
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SAMPLING_FUNCTIONS = {"rand", "randn", "randint", "randperm", "normal", "normal_", "uniform_", "bernoulli_"}
_has_private_generators = ContextVar("has_private_generators", default=False)


def derive_seed(seed: int, *names: str | int | bytes) -> int:
    """Return a 32-bit seed derived from the SHA-256 digest of `seed` and `names`."""
    hasher = hashlib.sha256()
    for name in (seed, *names):
        hasher.update((name if isinstance(name, bytes) else str(name).encode()) + b"\0")
    return int.from_bytes(hasher.digest()[:4])


def set_seed(seed: int) -> None:
    """Seed the global random number generators of Python, numpy and torch with `seed`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def hash_generator_states() -> bytes:
    """Return a digest of the global generators' states, which changes with every draw."""
    gpu_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torch_states = [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpu_states)]
    return hashlib.sha256(pickle.dumps((random.getstate(), np.random.get_state(), torch_states))).digest()


class _PrivateGeneratorMode(TorchFunctionMode):
    """A context in which the functions that initialize modules draw from a CPU generator with `seed`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_sampling = "generator" in kwargs or getattr(func, "__name__", "") in _SAMPLING_FUNCTIONS
        if is_sampling and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


@contextmanager
def use_private_generators() -> Iterator[None]:
    """Make `use_seed` in this thread seed a private generator for module initialization, and no global one."""
    with _has_private_generators.set(True):
        yield


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Call `set_seed(seed)`, and restore the previous generator states when the context exits."""
    if _has_private_generators.get():
        with _PrivateGeneratorMode(seed):
            yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpu_indices):
        set_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def image_noise(images: Tensor, seed: int, shape: Sequence[int] = ()) -> Tensor:
    """Return standard normal noise of `shape` for each of `images`.

    The noise of an image depends only on `seed` and the image's 8-bit pixel values.
    """
    pixels = (images.detach() * 255).round().to("cpu", torch.uint8).numpy()
    generators = (torch.Generator().manual_seed(derive_seed(seed, image.tobytes())) for image in pixels)
    noise = [torch.randn(tuple(shape), generator=generator) for generator in generators]
    return torch.stack(noise).to(images.device)
