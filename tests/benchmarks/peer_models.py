"""The forms in which third-party libraries receive the classifier."""

import torch


class UnoptimizedClassifier(torch.nn.Module):
    """The classifier of `experiment` as an ordinary module, as users of third-party libraries pass it."""

    def __init__(self, experiment):
        super().__init__()
        self.adapter = experiment.target_model.model_info.adapter
        network = experiment.target_model.create_classifier().module
        self.network = network.to(memory_format=torch.contiguous_format)
        self.eval()

    def forward(self, images):
        return self.adapter.select_outputs(self.network(self.adapter.normalize_inputs(images.float())))


class MixedPrecisionClassifier(UnoptimizedClassifier):
    """The same module as a user who tunes it for a GPU passes it: in bfloat16 and channels-last order."""

    def __init__(self, experiment):
        super().__init__(experiment)
        self.network.to(memory_format=torch.channels_last)

    def forward(self, images):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(images.contiguous(memory_format=torch.channels_last)).float()
