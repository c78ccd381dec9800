"""Faulty engines on the simulated device."""

import math

import pytest
import torch

import convtune
from cases import DTYPES, Case, error_of
from convtune._torch import original
from convtune.functional import conv2d

CASE = Case((4, 32, 24, 24), (32, 32, 3, 3), padding=1)
ONE_IMAGE = Case((1, 128, 96, 24), (128, 128, 3, 3), padding=1)


def failures():
    return [
        c
        for choice in convtune.choices()
        for c in choice.candidates
        if "failed" in (c.rejected or "")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong_band", ", not "),
        ("wrong", ", not "),
        ("unwritten", "left unwritten"),
        ("overrun", "outside its workspace"),
        ("fail", "failed to run"),
    ],
)
def test_a_faulty_winner_is_caught_in_every_direction(gpu, fault, reason, dtype):
    gpu.set_fault(lambda run: fault if run.tensor_cores else None)
    # The real cuDNN takes real time to build plans, and the faulty ones must get their turn.
    Case(CASE.input, CASE.weight, padding=1, dtype=dtype).check(max_search_seconds=100)
    for choice in convtune.choices():
        assert not choice.tensor_cores
        assert any(reason in (c.rejected or "") for c in choice.candidates), choice


def test_one_wrong_piece_is_caught_with_no_timing(gpu):
    options = {"max_workspace": "1280KiB", "cudnn_conv_algo_search": "HEURISTIC"}
    x, w = ONE_IMAGE.tensors()
    conv2d(x, w, padding=1, options=options)
    pieces = convtune.choices()[0].pieces
    assert pieces >= 3
    for bad in range(pieces):
        convtune.cache.clear()
        faults = iter([None] * bad + ["wrong"])
        gpu.set_fault(lambda run, faults=faults: next(faults, None))
        y = conv2d(x, w, padding=1, options=options)
        assert len(failures()) == 1
        assert error_of(y, torch.conv2d(x.double(), w.double(), padding=1)) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, "huge", "tiny", "constant", "sparse"])
def test_odd_values_condemn_no_engine(device, value, dtype):
    case = Case((2, 16, 12, 12), (16, 16, 3, 3), padding=1, dtype=dtype)
    x, w = case.tensors()
    if value in ("huge", "tiny"):
        x *= torch.finfo(dtype).max / 8 if value == "huge" else torch.finfo(dtype).tiny
    elif value == "constant":
        x.fill_(0.1), w.fill_(0.3)
    elif value == "sparse":
        x *= torch.rand(x.shape) < 0.002
    elif value == 0:
        x.zero_()
    else:
        x[0, 3, 5, 5] = value
    for budget in ("32MiB", "48KiB"):
        y = conv2d(
            x.requires_grad_(), w.requires_grad_(), padding=1, options={"max_workspace": budget}
        )
        y.backward(x.detach())
    assert len(convtune.choices()) == 6
    assert failures() == []


def test_a_check_that_proves_nothing_is_tried_again(gpu):
    gpu.set_fault(lambda run: "wrong" if run.tensor_cores else None)
    x, w = CASE.tensors()
    conv2d(x * 0, w)
    assert convtune.choices()[0].tensor_cores
    assert error_of(conv2d(x, w), torch.conv2d(x.double(), w.double())) < 1e-5
    assert not convtune.choices()[0].tensor_cores


def test_it_is_tried_three_times_at_most(gpu):
    x, w = CASE.tensors()
    checked = []
    for _ in range(5):
        before = gpu.counters().launches["answer_samples"]
        conv2d(x * 0, w)
        checked.append(gpu.counters().launches["answer_samples"] > before)
    assert checked == [True, True, True, False, False]


def test_when_every_engine_fails_torch_runs_it_with_a_warning(gpu):
    gpu.set_fault(lambda run: "wrong")
    case = Case((2, 8, 8, 8), (8, 8, 3, 3))
    with pytest.warns(RuntimeWarning, match="No plan works for .* failed the check"):
        case.check()
    runs = len(gpu.executions())
    case.check()
    assert len(gpu.executions()) == runs
    assert "no plan works" in convtune.report()


def test_engines_that_do_not_build_are_passed_over(gpu):
    x, w = CASE.tensors()
    options = {"cudnn_conv_algo_search": "HEURISTIC"}
    conv2d(x, w, options=options)
    broken = gpu.executions()[0].engine
    convtune.cache.clear()
    gpu.set_build_failure(lambda engine: engine == broken)
    conv2d(x, w, options=options)
    assert gpu.executions()[-1].engine != broken
    assert any("could not be built" in (c.rejected or "") for c in convtune.choices()[0].candidates)


def test_a_sticky_error_ends_the_search_and_names_the_engine(gpu):
    gpu.set_fault(lambda run: "sticky")
    with pytest.raises(convtune.Error, match=r'while running cudnn:(\d+) .*ban_engines="cudnn:\1"'):
        conv2d(*CASE.tensors())
    assert len(gpu.executions()) == 1
    assert convtune.stats().arena_bytes == 0


def test_an_interrupted_search_leaves_the_cache_and_arena_usable(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(original, "compute", interrupt)
        CASE.check()
    assert (convtune.stats().arena_bytes, convtune.choices()) == (0, [])
    CASE.check()
    assert len(convtune.choices()) == 3 and failures() == []
