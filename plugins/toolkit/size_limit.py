"""An image size limit for methods whose time or memory cost is prohibitive on large images."""

import bench


class MaxImageSizeMixin:
    max_side: int = bench.option(
        128, "Maximum image side in pixels; the method is skipped on larger images", ge=1
    )

    def check_image_size(self, task: bench.Task) -> None:
        """Raise `Skip` if the height or width of the images of `task` exceeds `max_side`."""
        if max(task.shape[1:]) > self.max_side:
            raise bench.Skip(
                f"image size {task.shape[1]}x{task.shape[2]} exceeds max_side={self.max_side} of "
                f"{getattr(self, 'title', 'the method')}; increase max_side to run it"
            )
