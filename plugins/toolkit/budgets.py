"""Default perturbation budgets and base classes that attacks share."""

import bench


def get_fgsm_budget(task: bench.Task) -> float:
    """Return the AC-GAN paper's FGSM budget for `task`, 0.2 (grayscale) or 0.05, rounded to 8-bit levels."""
    return (51 if task.grey else 13) / 255


def get_pgd_budget(task: bench.Task) -> float:
    """Return the PGD budget for `task`: 76/255 for grayscale images and 8/255 for color images."""
    return (76 if task.grey else 8) / 255


class TargetableAttack(bench.Attack):
    """An attack with a targeted and an untargeted form."""

    targeted: bool = bench.option(
        True, "Target a random incorrect class; if false, any misclassification succeeds"
    )

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("targeted" if self.targeted else "untargeted")


class FixedEpsilonAttack(TargetableAttack):
    """An attack whose default budget is that of pgd."""

    def default_budget(self, task: bench.Task) -> float:
        return get_pgd_budget(task)
