"""Gaussians whose covariance may be singular."""

import torch
from torch import Tensor


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Return W such that `|v W|^2` is the squared Mahalanobis norm of v under `covariance`.

    Eigenvalues are clamped to a small positive minimum, so `covariance` may be singular.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double())
    min_eigenvalue = 1e-9 * float(eigenvalues[-1]) + 1e-30
    return eigenvectors / eigenvalues.clamp(min=min_eigenvalue).sqrt()
