"""Runs every plugin on a CUDA device. These tests are skipped if there is none."""

import pytest
import torch
from conftest import get_result_row
from testing.test_contract import ALL_METHOD_ARGUMENTS, REGISTRY

import bench

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_all_plugins_run_on_cuda_and_guard_scores_match_on_cpu(cold_cache_environment):
    attacks = REGISTRY.list_names("attack")
    run = cold_cache_environment.run(
        device="cuda",
        attacks=attacks,
        spared=["correctors"],
        out=cold_cache_environment.temporary_directory / "out",
        **ALL_METHOD_ARGUMENTS,
    )
    assert run.record["failures"] == []
    assert get_result_row(run, "attack", "cw-lc", "cw-lc", "success").value > 0.95
    bench.export(
        cold_cache_environment.temporary_directory / "out",
        "jury",
        cold_cache_environment.temporary_directory / "guard",
        fpr=0.05,
    )
    images = torch.rand(5, 3, 10, 12)
    cuda_output, cpu_output = (
        bench.load(
            cold_cache_environment.temporary_directory / "guard",
            cold_cache_environment.load_network().to(device),
        )(images)
        for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(cuda_output.scores.cpu(), cpu_output.scores, rtol=1e-2, atol=1e-2)
