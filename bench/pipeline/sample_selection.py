"""The first steps of a run: split the dataset, check the classifier, and select the images to attack."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..config.inputs import RunInputs
from ..core.errors import InputError
from ..data.dataset_splits import DatasetSplits, split_dataset
from ..data.split import Split
from .execution_context import ExecutionContext, Step
from .local_executor import run_stage
from .task_graph import Stage, request_entry


def decode_dataset(execution_context: ExecutionContext, inputs: RunInputs) -> Stage[DatasetSplits]:
    """Return the splits of `inputs.dataset`, which are decoded and cached on first use."""
    key = execution_context.compute_key(split_dataset, inputs.dataset.digest, inputs.image_format)
    write_entry = partial(split_dataset, inputs.dataset, inputs.image_format)
    entry = yield from request_entry(Step("data", key, write_entry, "decode the dataset"))
    return DatasetSplits.open(entry, execution_context.device)


def open_dataset(execution_context: ExecutionContext, inputs: RunInputs) -> DatasetSplits:
    """Run `decode_dataset` in this process, and return its result."""
    return run_stage(execution_context, decode_dataset(execution_context, inputs))


@dataclass(frozen=True)
class EvaluationSet:
    """The evaluated split, the classifier's predictions on it, and the source images selected for attack."""

    split: Split
    """The evaluation split, or the tuning split with `--tune`."""
    is_correct: Tensor
    clean: Split
    """The images of `split` up to and including the last source image."""
    predictions: Tensor
    sources: Split
    misclassified: Split


def select_sources(split: Split, predictions: Tensor, source_count: int) -> EvaluationSet:
    """Select as sources the first `source_count` images of `split` whose `predictions` are correct."""
    is_correct = predictions == split.labels
    source_indices = is_correct.nonzero()[:source_count, 0]
    end_index = len(is_correct) if len(source_indices) < source_count else int(source_indices[-1]) + 1
    return EvaluationSet(
        split,
        is_correct,
        split[:end_index],
        predictions[:end_index],
        split[source_indices],
        split[:end_index][~is_correct[:end_index]],
    )


def check_accuracy(
    data: DatasetSplits, labels: Tensor, predictions: Tensor, min_accuracy: float | None, is_user_model: bool
) -> None:
    """Raise `InputError` if the balanced accuracy of `predictions` is zero or below `min_accuracy`.

    If that is None, the minimum is slightly above chance.
    Classes are weighted equally, so that always predicting the majority class is no better than chance.
    """
    class_sizes = labels.bincount()
    accuracy = float((labels.bincount((predictions == labels).double()) / class_sizes)[class_sizes > 0].mean())
    chance = 1 / data.task.classes
    min_accuracy = chance + min(chance, 0.1) if min_accuracy is None else min_accuracy
    if accuracy >= min_accuracy and accuracy > 0:
        return
    causes = "it was trained for too few epochs, or the labels do not match the images"
    if is_user_model:
        class_list = ", ".join(data.class_ids[:4]) + (", ..." if data.task.classes > 4 else "")
        causes = (
            "its weights are missing or wrong (--weights); it expects normalised pixels (--mean, --std) or "
            f"another size than {data.task.shape[1]}x{data.task.shape[2]} (--size); or its outputs are not in "
            f"the order of the data's classes, which is {class_list} (--outputs)"
        )
    raise InputError(
        f"the classifier's accuracy per class is {accuracy:.1%} on {len(labels)} clean images, where chance is "
        f"{chance:.1%}. Likely causes: {causes}. "
        f"To continue anyway, lower --min-accuracy from {min_accuracy:.3g}"
    )
