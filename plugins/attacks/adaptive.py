"""Detector-aware attacks that are derived from the detector's score and need no detector-specific code.

With a the gradient of the incorrect class's log-odds and b that of the score, the gradient family steps along

- joint: the gradient of `cross-entropy + w * score`, for several w (the AC-GAN paper's equation 7, whose
  detector term is printed with the wrong sign);
- selective: a until the image is adversarial, then -b (Bryniarski et al., 2022);
- orthogonal: the same, each minus its projection on the other.

Each image keeps its best result from those searches, from the unaware attack, from a transfer attack on a
substitute network, and from a search that only queries the score.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import bench

from ..parts.auxiliary_classifiers import SubstituteClassifier
from ..toolkit.aware_search import AwareSearch, normalize_l2
from ..toolkit.budgets import get_pgd_budget
from ..toolkit.classifier_training import augment_images

_STEP_SIZE_FRACTION = 0.3
"""The initial step size as a fraction of the budget."""


def _compute_gradient(values: Tensor, images: Tensor) -> Tensor:
    """Return the gradient of the sum of `values` with respect to `images`, and retain the graph."""
    return torch.autograd.grad(values.sum(), images, retain_graph=True)[0]


def _remove_projection(vector: Tensor, unit_vector: Tensor) -> Tensor:
    """Return `vector` minus 0.99 of its projection on `unit_vector`; parallel inputs leave a residual."""
    return vector - 0.99 * (vector * unit_vector).sum(dim=(1, 2, 3), keepdim=True) * unit_vector


class Adaptive(bench.CheckedAttack):
    """An attack that targets a random class and evades the detector, with the budget of pgd."""

    name = "adaptive"
    paper = (
        "Bryniarski et al. (2022), Evading Adversarial Example Detection Defenses "
        "with Orthogonal Projected Gradient Descent"
    )
    families = (
        bench.Family("unaware", aware=False),
        bench.Family("gradient", strongest=True),
        bench.Family("transfer"),
        bench.Family("query"),
    )

    steps: int = bench.option(
        60, "Number of steps per gradient search; an image stops at its first success", ge=1
    )
    weights: list[float] = bench.option(
        [1.0, 5.0, 25.0], "Weights of the score in the joint loss, in units of the score's spread"
    )
    queries: int = bench.option(200, "Number of queries in the gradient-free search", ge=1)
    draws: int = bench.option(
        4, "Number of samples over which a randomized detector's gradient is averaged", ge=1
    )
    substitute: SubstituteClassifier = bench.shared()

    def check(self) -> None:
        super().check()
        if not self.weights:
            raise bench.InputError(
                f"attack.{self.name}.weights must contain at least one value, got {self.weights}"
            )

    def default_budget(self, task: bench.Task) -> float:
        return get_pgd_budget(task)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        search, family = AwareSearch(images, labels, targets, context), context.only
        # With an unbounded budget, the search takes more steps instead of larger steps.
        effective_budget = min(
            search.budget, max(self.budget or 0, 2 * get_pgd_budget(context.classifier.task))
        )
        run_search = partial(
            search.run_gradient_search,
            steps=self.steps * (3 if search.budget >= 1 else 1),
            initial_step_size=_STEP_SIZE_FRACTION * effective_budget,
        )
        network = context.classifier.prepared(exact=False)

        def compute_unaware_direction(
            quantized: Tensor, indices: Tensor, transfer: bool = False
        ) -> tuple[Tensor, Tensor]:
            log_odds = search.compute_log_odds(logits := network(quantized), indices)
            if transfer:
                substitute_log_odds = search.compute_log_odds(
                    self.substitute.network(augment_images(quantized, flip=False)), indices
                )
                log_odds = -torch.logaddexp(-log_odds, -substitute_log_odds)
            is_first_success = (search.compute_margin(logits.detach(), indices) > 0) & search.best_scores[
                indices
            ].isinf()
            return _compute_gradient(log_odds, quantized), is_first_success

        if family in (None, "gradient"):
            assert context.defence is not None
            for classes in self._select_target_classes(search, context.defence):
                compute_direction = self._create_direction_function(search, context.defence, classes)
                for weight in self.weights:
                    run_search(partial(compute_direction, weight, False))
                run_search(partial(compute_direction, self.weights[len(self.weights) // 2], False), sparse=True)
                run_search(partial(compute_direction, None, False))
                run_search(partial(compute_direction, None, True), start=search.best_images, sparse=True)
        if family in (None, "unaware", "query"):
            run_search(compute_unaware_direction)
        if family in (None, "transfer"):
            run_search(partial(compute_unaware_direction, transfer=True))
        if family in (None, "query"):
            search.run_query_search(self.queries)
        assert context.steps is not None
        context.steps[search.is_success] = search.step_counts[search.is_success]
        return search.best_images

    def _select_target_classes(self, search: AwareSearch, defence: bench.Defence) -> list[Tensor]:
        """Return, for each round of searches, the target class of each image of `search`."""
        return [search.targets]

    def _create_direction_function(
        self, search: AwareSearch, defence: bench.Defence, classes: Tensor
    ) -> Callable[..., tuple[Tensor, Tensor]]:
        """Return a function that computes the step direction towards `classes` against `defence`.

        It follows the joint loss with `weight` or, if `weight` is None, the selective or `orthogonal`
        direction.
        """
        sample_count = self.draws if defence.is_random(search.clean_images[:4]) else 0

        def compute_direction(
            weight: float | None, orthogonal: bool, quantized: Tensor, indices: Tensor
        ) -> tuple[Tensor, Tensor]:
            target_classes = classes[indices]
            seeds = torch.randint(1, 1 << 30, (sample_count,)).tolist() or [0]
            probes = [defence.probe(quantized, target_classes, seed) for seed in seeds]
            logits, scores = probes[0][0], torch.stack([probe_scores for _, probe_scores in probes]).mean(dim=0)
            log_odds = bench.log_odds(logits, target_classes)
            is_adversarial = (
                bench.Goal("targeted").compute_margin(logits.detach(), target_classes, target_classes) > 0
            )
            should_evaluate = (search.compute_margin(logits.detach(), indices) > 0) & (
                scores.detach() <= defence.threshold
            )
            # asinh prevents a heavy-tailed score from dominating the classifier's term.
            excess = torch.asinh((scores - defence.threshold) / defence.spread + 1)
            if weight is not None:
                return _compute_gradient(
                    functional.logsigmoid(log_odds) - weight * excess, quantized
                ), should_evaluate
            if not orthogonal:
                return _compute_gradient(
                    torch.where(is_adversarial, -excess, log_odds), quantized
                ), should_evaluate
            class_direction, score_direction = (
                normalize_l2(_compute_gradient(log_odds, quantized)),
                normalize_l2(_compute_gradient(-excess, quantized)),
            )
            return torch.where(
                is_adversarial[:, None, None, None],
                _remove_projection(score_direction, class_direction),
                _remove_projection(class_direction, score_direction),
            ), should_evaluate

        return compute_direction


class AdaptiveUntargeted(Adaptive):
    """The untargeted adaptive attack, starting with the incorrect class of lowest detector score."""

    name = "adaptive-untargeted"

    rivals: int = bench.option(3, "Number of incorrect classes to try", ge=1)

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("untargeted")

    @torch.no_grad()
    def _select_target_classes(self, search: AwareSearch, defence: bench.Defence) -> list[Tensor]:
        """Return the best `rivals` incorrect classes per image, ranked by `defence` score and by logit."""
        logits = defence.judge(search.clean_images)[0].scatter(1, search.labels[:, None], -torch.inf)
        top_classes = logits.topk(min(9, logits.shape[1] - 1), dim=1).indices
        scores = torch.stack(
            [defence.probe(search.clean_images, classes)[1] for classes in top_classes.T], dim=1
        )
        # The logit rank also contributes, and decides the order if the score is independent of the class.
        ranks = scores.argsort(dim=1, stable=True).argsort(dim=1) + 0.4 * torch.arange(top_classes.shape[1]).to(
            scores
        )
        return list(top_classes.gather(1, ranks.argsort(dim=1))[:, : self.rivals].T)
