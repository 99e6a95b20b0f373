"""The classifier interface that plugins receive."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core import precision
from ..core.batching import get_device_batch_size
from ..core.errors import PluginError
from .introspection import ModelInfo, fuse_batch_norm, make_probe_images
from .kernel_fusion import fuse_convolution_relu

ForwardOutput = tuple[Tensor, dict[str, Tensor]]
"""The logits, and the features keyed by layer name."""
FeatureTransform = Callable[[Tensor], Tensor]
"""A function that returns a replacement for a layer's features."""
_LOGITS = "\0logits"


class _StopForward(Exception):
    """Raised by a hook to end a forward pass once every requested layer has been read."""


class Classifier:
    """A frozen classifier in evaluation mode, with named layers. All its outputs are differentiable.

    Each plugin receives its own instance, which copies the network on first use.
    """

    def __init__(
        self,
        copy_network: Callable[[], nn.Module],
        model_info: ModelInfo,
        device: torch.device,
        get_cached_output: Callable[[Tensor, Sequence[str]], ForwardOutput | None] | None = None,
    ) -> None:
        """Wrap the network that `copy_network` returns and `model_info` describes, on `device`.

        `get_cached_output(images, layers)` returns the output of a shared forward pass, or None on a cache
        miss.
        """
        self._copy_network, self._model_info, self._get_cached_output = (
            copy_network,
            model_info,
            get_cached_output,
        )
        self.task = model_info.task.model_copy(deep=True)
        """The image shape, the class count, and the network's layers and stages."""
        self.device = device
        """The device on which the network runs."""
        self.exact = True
        """Whether full precision is required. It is False while forward passes only provide an attack's
        gradient.
        """

    @cached_property
    def module(self) -> nn.Module:
        """The raw network, without `--mean`, `--std` and `--outputs`. A plugin that modifies it fails."""
        module = precision.move_to_device(self._copy_network(), self.device, self._model_info.channels_last)
        self._weights_checksum = _compute_checksum(module)
        return module

    @property
    def batch_size(self) -> int:
        """The number of images per pass that keeps `device` busy, for `bench.map_batches`."""
        return get_device_batch_size(self.task, self.device)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits of `images`."""
        return self.read(images, [])[0]

    def read(self, images: Tensor, layers: Sequence[str]) -> ForwardOutput:
        """Return the logits of `images` and their features at each of `layers`, from one forward pass."""
        if cached_output := self._read_cache(images, layers):
            return cached_output
        outputs = self._run_forward(images, [*layers, _LOGITS], {})
        return outputs.pop(_LOGITS), outputs

    def features(self, images: Tensor, layer: str = "penultimate") -> Tensor:
        """Return the features of `images` at `layer`, without running the subsequent layers."""
        cached_output = self._read_cache(images, [layer])
        return (cached_output[1] if cached_output else self._run_forward(images, [layer], {}))[layer]

    def substitute(self, images: Tensor, layer: str, edit: FeatureTransform) -> Tensor:
        """Return the logits of `images` when the features at `layer` are replaced by `edit(features)`."""
        return self._run_forward(images, [_LOGITS], {layer: edit})[_LOGITS]

    def prepared(self, exact: bool = True) -> FusedClassifier:
        """Return a module from images to logits, with batch norm fused, for attacks to differentiate.

        If `exact` is False, it uses bfloat16 where the hardware supports it, and otherwise Winograd
        convolution.
        """
        uses_cudnn = not exact and self.device.type == "cuda" and precision.has_bfloat16(self.device)
        return FusedClassifier(self._cudnn_classifier if uses_cudnn else self._fused_classifier, exact)

    @contextmanager
    def use_precision(self, exact: bool) -> Iterator[None]:
        """Set `self.exact` to `exact` within the context. False selects the fast arithmetic for attack
        gradients.
        """
        previous_exact, self.exact = self.exact, exact
        try:
            yield
        finally:
            self.exact = previous_exact

    def check_unchanged(self) -> None:
        """Raise `PluginError` if `module` is in training mode or its weights have changed."""
        if "module" not in vars(self):
            return
        if any(layer.training for layer in self.module.modules()):
            raise PluginError("the plugin left classifier.module in training mode")
        if not torch.equal(_compute_checksum(self.module), self._weights_checksum):
            raise PluginError("the plugin changed the classifier's weights in classifier.module")

    @cached_property
    def _fused_classifier(self) -> Classifier:
        return Classifier(
            lambda: fuse_batch_norm(self._copy_network(), self._model_info.fusable_pairs),
            self._model_info,
            self.device,
        )

    @cached_property
    def _cudnn_classifier(self) -> Classifier:
        """`_fused_classifier` with fused cuDNN kernels, if the network can be traced."""
        if self._model_info.channels_last and not self._model_info.logits:
            inputs = self._model_info.adapter.normalize_inputs(make_probe_images(self.task.shape, self.device))
            if (network := fuse_convolution_relu(self._fused_classifier.module, inputs)) is not None:
                return Classifier(lambda: network, self._model_info, self.device)
        return self._fused_classifier

    def _read_cache(self, images: Tensor, layers: Sequence[str]) -> ForwardOutput | None:
        return self._get_cached_output(images, layers) if self._get_cached_output else None

    def _run_forward(
        self, images: Tensor, requested_layers: Sequence[str], transforms: Mapping[str, FeatureTransform]
    ) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}

        def process_features(layer: str, features: Tensor) -> Tensor:
            if layer == _LOGITS:
                features = self._model_info.adapter.select_outputs(features)
            if layer in transforms:
                features = transforms[layer](features.clone()).clone()
            if layer in requested_layers:  # copy, because the next operation may be in-place
                dtype = features.dtype if self.exact else torch.float32
                outputs[layer] = features.to(dtype, memory_format=torch.contiguous_format, copy=True)
                if len(outputs) == len(set(requested_layers)):
                    raise _StopForward
            return features

        def handle_input(layer: str, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return process_features(layer, inputs[0]), *inputs[1:]

        def handle_output(layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
            return process_features(layer, output)

        memory_format = torch.channels_last if self._model_info.channels_last else torch.contiguous_format
        images = images.to(torch.float32, memory_format=memory_format, copy=True)
        with ExitStack() as hooks, suppress(_StopForward):
            if not self.exact:
                hooks.enter_context(precision.use_gradient_precision(self.device))
            for layer in dict.fromkeys([*transforms, *requested_layers]):
                if layer == _LOGITS:
                    name, side = self._model_info.logits, "output"
                else:
                    self.task.get_layer_shape(layer)
                    name, side = self._model_info.hook_points[layer]
                module = self.module.get_submodule(name)
                if not name and side == "input":
                    images = process_features(layer, images)
                elif side == "input":
                    hooks.enter_context(module.register_forward_pre_hook(partial(handle_input, layer)))
                elif name:
                    hooks.enter_context(module.register_forward_hook(partial(handle_output, layer)))
            process_features(_LOGITS, self.module(self._model_info.adapter.normalize_inputs(images)))
        return outputs


def _compute_checksum(module: nn.Module) -> Tensor:
    """Return the sum of each parameter and buffer of `module`, which costs far less than a digest."""
    sums = [values.sum(dtype=torch.float64) for values in module.state_dict().values()]
    return torch.stack(sums).nan_to_num() if sums else torch.empty(0)


class FusedClassifier(nn.Module):
    """A classifier as the plain module that ART requires, from images of any float dtype to float32 logits."""

    def __init__(self, classifier: Classifier, exact: bool) -> None:
        """Wrap `classifier`, which runs in full precision if `exact` is True."""
        super().__init__()
        self.classifier, self.network, self.exact = classifier, classifier.module, exact
        self.is_reduced_precision = not exact and precision.has_bfloat16(classifier.device)
        """Whether the module computes in bfloat16."""
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Return the float32 logits of `images`."""
        with self.classifier.use_precision(self.exact):
            return self.classifier(images).float()
