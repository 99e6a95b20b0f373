"""The shifted copies of an image that `jury` and `shift-gap` show to the classifier."""

from torch import Tensor
from torch.nn import functional


def create_shifted_views(images: Tensor, flip: bool) -> list[Tensor]:
    """Return two copies of `images` that are shifted in opposite directions, and flipped if `flip`.

    The shift is an odd number of pixels, so that strided layers sample different positions.
    """
    shift = max(images.shape[2:]) // 64 * 2 + 1
    padded, (height, width) = functional.pad(images, (shift,) * 4, mode="replicate"), images.shape[2:]
    first, second = padded[:, :, :height, :width], padded[:, :, -height:, -width:]
    return [first.flip(3), second.flip(3)] if flip else [first, second]
