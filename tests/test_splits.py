"""Every kind of split, forced, against float64. Results and workspaces are poisoned first."""

import collections
import random

import convtune
import pytest
import torch
from cases import TOLERANCES, error_of, random_case
from convtune import _native
from convtune._torch.engines.base import TORCH_DTYPES
from convtune._vocabulary import BACKWARD_DATA, BACKWARD_FILTER, CUT_AXES, FULL_ALIGNMENT
from forcing import exact_result, operands, run_forced


def random_problem(seed, direction):
    case, rng = random_case(seed, transposed=False), random.Random(seed)
    post = [padding + rng.choice((0, 0, 1, 4)) for padding in case.padding]
    return _native.Problem(
        direction,
        TORCH_DTYPES.index(case.dtype),
        case.input,
        case.weight,
        case.stride,
        case.padding,
        post,
        case.dilation,
        case.groups,
        case.last,
        False,
        FULL_ALIGNMENT,
    )


def random_split(rng, p):
    x, w, y = p.shapes
    rows = y[2:]
    if p.direction == BACKWARD_DATA:
        rows = [
            -(-(n + pre % s) // s) for n, pre, s in zip(x[2:], p.pre_padding, p.stride, strict=True)
        ]
    units = [x[0], p.groups, w[0] // p.groups, w[1], *[1] * (3 - p.rank), *rows]
    counts = [1] * len(units)
    for axis in rng.sample(range(len(units)), rng.choice((2, 3, 4))):
        counts[axis] = rng.randint(1, min(units[axis], rng.choice((3, 3, 7))))
    if counts[2] > 1 or counts[3] > 1:
        counts[1] = p.groups
    return _native.Split(counts, [rng.random() < 0.25 for _ in range(3)], rng.random() < 0.15)


@pytest.mark.parametrize("direction", range(3))
def test_random_splits_are_exact(device, direction):
    covered = collections.Counter()
    for seed in range(250 if device == "cpu" else 100):
        rng, problem = random.Random(seed), random_problem(seed, direction)
        split, dtype = random_split(rng, problem), TORCH_DTYPES[problem.dtype]
        try:
            if len(problem.pieces(split)) > 12:
                continue
        except convtune.Error as error:
            assert "no piece of the split has any input" in str(error)
            continue
        tensors = operands(problem, dtype)
        pick = rng.choice if device == "cpu" else lambda engines: engines[0]
        found = run_forced(device, problem, split, tensors, pick)
        if found is not None:
            assert error_of(found, exact_result(problem, tensors)) <= TOLERANCES[dtype], (
                f"seed {seed}"
            )
            covered.update(axis for axis, n in zip(CUT_AXES, split.counts, strict=True) if n > 1)
            covered.update(staged=any(split.staged), other_layout=split.other_layout)
    assert min(covered[kind] for kind in (*CUT_AXES, "staged", "other_layout")) >= 2, covered


@pytest.mark.parametrize("counts", [(64, 1, 1, 1, 1, 1, 1), (4, 1, 1, 1, 1, 4, 4)])
def test_bfloat16_weight_gradients_lose_little_over_64_pieces(device, counts):
    code = TORCH_DTYPES.index(torch.bfloat16)
    problem = _native.Problem(
        BACKWARD_FILTER,
        code,
        (64, 16, 16, 16),
        (16, 16, 3, 3),
        (1, 1),
        (1, 1),
        (1, 1),
        (1, 1),
        1,
        False,
        False,
        FULL_ALIGNMENT,
    )
    tensors = operands(problem, torch.bfloat16)
    exact = exact_result(problem, tensors)

    def distance(counts):
        split = _native.Split(counts, (False,) * 3, False)
        found = run_forced(device, problem, split, tensors, lambda engines: engines[-1])
        return (found.double() - exact).norm()

    assert distance(counts) <= 2 * distance((1,) * 7)
