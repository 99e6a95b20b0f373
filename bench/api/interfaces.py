"""The base classes of models, parts, detectors and correctors. All images are float32 NCHW in [0, 1]."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor, nn

from ..core.task import Task
from ..models.classifier import Classifier
from .component import Component
from .context import Context
from .visualization import Plot, Samples


class Fittable(Component, ABC):
    """A plugin with fitted state: tensors, arrays, plain values, modules, and lists or dicts of those."""

    fitted_on: ClassVar[tuple[str, ...]] = ()
    """The attacks that the plugin trains on without `Context.attacked`. They mark its row as supervised."""

    @property
    def needs_classifier(self) -> bool:
        """Whether `fit` uses the classifier. If not, one fit is reused for every classifier."""
        return True

    def build(self, task: Task) -> None:
        """Create the untrained modules for `task`. This runs before `fit` and before saved state is loaded."""

    def fit(self, context: Context) -> None:
        """Fit the state to the data in `context`. Shared parts are already fitted."""

    def illustrate(self, samples: Samples, classifier: Classifier) -> Iterable[Plot]:
        """Return plots of the fitted plugin for the report, computed from `samples` and `classifier`."""
        return []


class Part(Fittable):
    """A fitted component that methods share. Parts with equal options are fitted once."""

    kind = "part"
    """The plugin kind."""


class Model(Fittable):
    """The base class of classifiers that the suite trains."""

    kind = "model"
    """The plugin kind."""
    needs_classifier = False
    """A model is fitted without a classifier."""

    def caveat(self) -> str | None:
        """Return a warning for the report, such as that pretraining may include the test images, or None."""
        return None

    @abstractmethod
    def module(self) -> nn.Module:
        """Return the fitted network, which maps images to logits."""


class Detector(Fittable):
    """The base class of detectors, which score how likely each image is to be adversarial."""

    kind = "detector"
    """The plugin kind."""

    @abstractmethod
    def score(self, images: Tensor, classifier: Classifier) -> Tensor:
        """Return one finite score for each of `images`, which are inputs of `classifier`.

        A higher score means more likely adversarial. A score must not depend on the other images in the batch.
        """

    def surrogate(self, images: Tensor, classifier: Classifier) -> Tensor:
        """Return the scores of `images` that aware attacks differentiate: `score(images, classifier)` by
        default.

        Override this method if `score` has no useful gradient.
        """
        return self.score(images, classifier)


class Corrector(Fittable):
    """The base class of correctors, which predict the true class of an adversarial image.

    A subclass defines `correct`, `reconstruct` or both.
    """

    kind = "corrector"
    """The plugin kind."""

    def correct(self, images: Tensor, classifier: Classifier) -> Tensor:
        """Return a score per class for each of `images`: by default, the logits of the reconstructions.

        The harness includes or excludes the class that `classifier` predicts.
        """
        return classifier(self.reconstruct(images, classifier))

    def reconstruct(self, images: Tensor, classifier: Classifier) -> Tensor:
        """Return reconstructions of `images`, which are inputs of `classifier`, without the perturbation."""
        raise NotImplementedError(f"{type(self).__name__} defines neither correct() nor reconstruct()")


def classifies_reconstructions(plugin: Fittable) -> bool:
    """Return whether `plugin` defines `reconstruct` and inherits the default `Corrector.correct`."""
    return has_reconstruct(plugin) and getattr(type(plugin), "correct", None) is Corrector.correct


def has_reconstruct(plugin: Fittable) -> bool:
    """Return whether `plugin` defines `reconstruct`. A detector may also define it, for the report."""
    return getattr(type(plugin), "reconstruct", Corrector.reconstruct) is not Corrector.reconstruct
