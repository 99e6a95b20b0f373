"""The baseline that a useful corrector must outperform."""

from torch import Tensor

import bench


class SecondBestClassCorrector(bench.Corrector):
    """The classifier's own logits, which give its second-best class once the prediction is excluded."""

    name = "runner-up"
    control = True

    def correct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return classifier(images)
