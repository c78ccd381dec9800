"""Outputs and gradients against torch in float64, on the CPU and on the simulated device."""

import random

import pytest

import convtune
from cases import Case, random_case

BUDGETS = (0, 1, 2000, 2**13, 2**15, 2**17, 2**25)


@pytest.mark.parametrize("first_seed", range(0, 160, 40))
def test_random_geometries_at_every_budget(device, first_seed):
    split = 0
    for seed in range(first_seed, first_seed + 40):
        rng = random.Random(-seed)
        budget = rng.choice(BUDGETS)
        mode = rng.choice(("EXHAUSTIVE", "EXHAUSTIVE", "HEURISTIC", "DEFAULT"))
        convtune.cache.clear()
        random_case(seed).check(max_workspace=budget, cudnn_conv_algo_search=mode)
        choices = convtune.choices()
        assert len(choices) == 3, f"seed {seed}"
        assert convtune.stats().peak_workspace_bytes <= budget
        # Nothing is wrong with any engine here, so the check must condemn none.
        tried = [c for choice in choices for c in choice.candidates]
        assert not [c for c in tried if "failed" in (c.rejected or "")], f"seed {seed}"
        split += sum(c.pieces > 1 for c in tried)
    assert split


@pytest.mark.parametrize("mode", ["EXHAUSTIVE", "HEURISTIC"])
def test_a_batch_split_keeps_tensor_cores(gpu, mode):
    case = Case((16, 64, 28, 28), (64, 64, 3, 3), padding=1)
    case.check(max_workspace="2MiB", cudnn_conv_algo_search=mode)
    for choice in convtune.choices():
        assert choice.tensor_cores and choice.pieces > 1
        assert choice.workspace_bytes <= 2 * 2**20
    assert any(run.beta == 1 for run in gpu.executions())


def test_same_padding_with_an_even_kernel_reaches_the_engine_unpadded(gpu):
    Case((2, 8, 9, 9), (8, 8, 2, 4), padding="same", dilation=(3, 1)).check()
    assert {run.x_shape for run in gpu.executions()} == {(2, 8, 9, 9)}
