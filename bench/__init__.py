"""Score adversarial-example detectors and correctors on the same attacks."""

# The imports are lazy, so that `bench --help` does not import torch.
lazy from . import testing
lazy from .api.attack import Attack, AttackContext, CheckedAttack
lazy from .api.attack_family import Family
lazy from .api.component import fitted, option, shared
lazy from .api.context import Attacked, Context
lazy from .api.defence import Defence
lazy from .api.interfaces import Corrector, Detector, Model, Part
lazy from .api.registry import hookimpl
lazy from .api.training import InMemory, Updates, warm_decay
lazy from .api.visualization import Grid, Samples, Scatter
lazy from .core.batching import map_batches
lazy from .core.cuda_graphs import CapturedStep
lazy from .core.errors import InputError, PluginError, Skip
lazy from .core.names import base_name
lazy from .core.precision import fast
lazy from .core.seeding import image_noise
lazy from .core.task import Task
lazy from .core.threat import Goal, Threat, as_judged, log_odds
lazy from .data.split import Split
lazy from .guard.exporting import export
lazy from .guard.runtime import Guard, load
lazy from .models.classifier import Classifier
lazy from .runner import run
