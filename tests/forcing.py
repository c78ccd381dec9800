"""Runs a problem with a given split and engine, by loading a record that says they are fastest."""

import math

import torch
import torch.nn.functional as F
from convtune import _devices, _native
from convtune._torch import backends, original
from convtune._vocabulary import RESULT


def tuner_and_environment(device):
    backend = backends.backend_for(torch.device("cpu"))
    if device == "cpu":
        environment = _devices.host().environment | backends.host_environment()
        return backend.tuner(), backend.tuner().catalog, _devices.environment_text(environment)
    import simulated

    environment = simulated.shared_gpu().places[0].environment
    return backend.tuner(), backend.tuner().tuner.catalog, _devices.environment_text(environment)


def operands(problem, dtype):
    generator = torch.Generator().manual_seed(3)
    return [
        torch.empty_strided(shape, strides, dtype=dtype).copy_(
            torch.randn(shape, generator=generator)
        )
        for shape, strides in zip(problem.shapes, problem.strides, strict=True)
    ]


def exact_result(problem, tensors):
    x, w, y = (t.double().contiguous().nan_to_num().requires_grad_() for t in tensors)
    padded = F.pad(x, original.pads(problem.pre_padding, problem.post_padding))
    out = getattr(F, f"conv{problem.rank}d")(
        padded, w, None, problem.stride, 0, problem.dilation, problem.groups
    )
    return (out, *torch.autograd.grad(out, (x, w), y))[problem.direction].detach()


def run_forced(device, problem, split, tensors, pick):
    """`pick` chooses among a piece's engines. None if torch was left to run it whole."""
    tuner, catalog, environment = tuner_and_environment(device)
    engines = [pick([e for e in catalog.list(p) if not e.excluded]) for p in problem.pieces(split)]
    plan = _native.Plan(split, engines, 0)
    record = _native.Record([_native.Candidate(plan, 1e-9, "", False)], [], 0)
    _native.clear_cache()
    _native.load_record(environment, problem, record)
    policy = backends.resolve("frozen=1\nmax_workspace=1GiB", device == "cpu").policy
    result = tensors[RESULT[problem.direction]]
    # The first call is checked. The second is as every later one.
    for _ in range(2):
        result.fill_(math.nan)
        outcome = tuner.run(problem, policy, *(t.data_ptr() for t in tensors), 0)
    [snapshot] = _native.snapshots()
    assert snapshot.record.candidates[0].rejected == ""
    assert snapshot.choices[0][1].plan.same_as(plan)
    return None if outcome else result
