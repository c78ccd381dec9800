"""The search on the simulated device, whose clock the tests script."""

import collections
import concurrent.futures
import threading

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import convtune
from cases import Case
from convtune import _native
from convtune._torch.arguments import obstacle
from convtune.functional import conv2d

CASE = Case((16, 64, 28, 28), (64, 64, 3, 3), padding=1)


def forward(case=CASE, **options):
    return case.call(convtune.functional, *case.tensors(), options=options)


def number(choice):
    return int(choice.engine.split()[0].rstrip(",").removeprefix("cudnn:"))


def timed(choice):
    return [c for c in choice.candidates if c.seconds is not None]


@pytest.fixture
def counting(gpu):
    gpu.skip_arithmetic()
    return gpu


def test_whichever_engine_is_fastest_wins(counting):
    forward()
    numbers = {number(c) for c in timed(convtune.choices()[0])}
    assert len(numbers) >= 3
    for fastest in numbers:
        convtune.cache.clear()
        counting.set_clock(lambda run, fastest=fastest: 1e-4 if run.engine == fastest else 3e-4)
        forward()
        [choice] = convtune.choices()
        assert (number(choice), choice.seconds) == (fastest, pytest.approx(1e-4, rel=1e-3))


def test_within_noise_less_workspace_wins(counting):
    forward()
    leanest = min(c.workspace_bytes for c in timed(convtune.choices()[0]))
    for slower, wins in ((1.01, True), (1.05, False)):
        convtune.cache.clear()
        counting.set_clock(
            lambda run, s=slower: 1e-4 * (s if run.workspace_bytes == leanest else 1)
        )
        forward()
        assert (convtune.choices()[0].workspace_bytes == leanest) == wins


def test_clear_losers_are_timed_once_and_close_rivals_again(counting):
    forward()
    numbers = collections.Counter(number(c) for c in timed(convtune.choices()[0]))
    [(close, _)], start = numbers.most_common(1), len(counting.executions())
    convtune.cache.clear()
    counting.set_clock(lambda run: 1e-4 if run.engine == close else 1e-3)
    forward()
    runs = collections.Counter(
        (r.engine == close, r.engine, r.knobs, r.workspace_bytes)
        for r in counting.executions()[start:]
    )
    assert {count for key, count in runs.items() if not key[0]} == {2}
    assert min(count for key, count in runs.items() if key[0]) > 2


def test_nothing_is_listed_or_built_twice(counting):
    for budget in ("2MiB", "3MiB", "1GiB", "2MiB"):
        CASE.results(options={"max_workspace": budget})
    for log in (counting.built(), counting.listed()):
        assert len(log) == len(set(log)) > 10


def test_a_trial_far_behind_is_abandoned(counting):
    case = Case((64, 64, 28, 28), (64, 64, 3, 3), padding=1)
    counting.set_clock(lambda run: 2e-3 if run.x_shape[0] == 64 else 1e-2)
    forward(case, max_workspace="1MiB", max_search_seconds=100)
    [choice] = convtune.choices()
    [abandoned, *_] = [c for c in choice.candidates if "abandoned" in (c.rejected or "")]
    assert choice.pieces == 1 and abandoned.seconds is None
    runs = collections.Counter(
        (r.engine, r.knobs) for r in counting.executions() if r.x_shape[0] < 64
    )
    # Only the first plan, which had none to be behind, ran all of its pieces.
    assert len(runs) > 2
    assert sorted(runs.values())[-2] < abandoned.pieces / 4


def test_an_engine_that_fits_whole_is_not_also_timed_in_pieces(counting):
    forward(max_workspace="1GiB")
    assert {c.pieces for c in convtune.choices()[0].candidates} == {1}


def test_no_plan_starts_after_the_time_limit(counting):
    counting.set_clock(lambda run: 30.0)
    forward(max_search_seconds=100)
    assert len(timed(convtune.choices()[0])) == 2
    convtune.cache.clear()
    forward(max_search_seconds=0)
    assert len(timed(convtune.choices()[0])) == 1


def test_a_new_budget_times_only_new_plans(counting):
    forward(max_workspace="1GiB")
    searches, runs = convtune.stats().searches, len(counting.executions())
    forward(max_workspace="512MiB")
    assert (convtune.stats().searches, len(counting.executions())) == (searches, runs + 1)
    forward(max_workspace="2MiB")
    assert convtune.stats().searches == searches + 1
    assert [c.workspace_bytes <= 2 * 2**20 for c in convtune.choices()] == [False, False, True]


@pytest.mark.parametrize(
    "options",
    [
        {"cudnn_conv_algo_search": "HEURISTIC"},
        {"cudnn_conv_algo_search": "DEFAULT"},
        {"deterministic": True},
    ],
)
def test_untimed_modes_run_once(counting, options):
    searches = convtune.stats().searches
    forward(**options)
    assert (len(counting.executions()), convtune.stats().searches) == (1, searches)
    assert convtune.choices()[0].seconds is None


def test_deterministic_ignores_this_processs_timings_and_free_memory(counting):
    options = {"cudnn_conv_use_max_workspace": True, "deterministic": True}
    forward(**options)
    [first] = convtune.choices()
    assert counting.counters().mem_info_calls == 0
    convtune.cache.clear()
    counting.set_clock(lambda run: 1e-2 if run.engine == number(first) else 1e-4)
    forward()
    forward(**options)
    searched, deterministic = convtune.choices()
    assert searched.engine != deterministic.engine == first.engine


def test_torchs_flags_set_the_filters(counting):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        forward()
    assert not any(run.tensor_cores for run in counting.executions())
    forward()
    assert [choice.tensor_cores for choice in convtune.choices()] == [False, True]


def test_the_flag_reads_free_memory_once_a_problem(counting):
    counting.set_capacity(48 * 2**20)
    for _ in range(3):
        forward(Case((64, 64, 80, 80), (64, 64, 3, 3)), cudnn_conv_use_max_workspace=True)
    assert counting.counters().mem_info_calls == 1
    [(_, choice)] = _native.snapshots()[0].choices
    assert (
        choice.plan.workspace_bytes
        <= choice.budget_bytes
        == pytest.approx(0.9 * 48 * 2**20, abs=10)
    )


def test_the_flag_is_not_starved_by_the_frameworks_cache(counting):
    counting.set_capacity(0)
    counting.on_empty_cache = lambda: counting.set_capacity(2**30)
    forward(cudnn_conv_use_max_workspace=True)
    [choice] = convtune.choices()
    assert choice.tensor_cores and choice.pieces == 1


def test_switching_cudnn_off_leaves_gpu_tensors_to_torch():
    with FakeTensorMode():
        x = torch.empty(1, 1, 3, 3, device="cuda")
    assert obstacle(x, x, None) == ""
    with torch.backends.cudnn.flags(enabled=False):
        assert "cudnn.enabled is off" in obstacle(x, x, None)


def test_a_gradient_that_nobody_wants_is_not_searched(counting):
    x, w = CASE.tensors()
    conv2d(x, w.requires_grad_(), padding=1).sum().backward()
    assert {run.direction for run in counting.executions()} == {"forward", "backward_filter"}


def test_eight_threads_and_many_modules_cause_one_search(device):
    layers = [convtune.Conv2d(16, 16, 3, padding=1) for _ in range(24)]
    x, barrier = torch.randn(4, 16, 20, 20), threading.Barrier(8)
    before = convtune.stats()

    def work(mine):
        barrier.wait()
        return [layer(x) for layer in mine]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outputs = [
            y for ys in pool.map(work, [layers[i : i + 3] for i in range(0, 24, 3)]) for y in ys
        ]
    after = convtune.stats()
    assert (after.searches, after.cache_hits, after.cache_entries) == (
        before.searches + 1,
        before.cache_hits + 23,
        1,
    )
    for layer, y in zip(layers, outputs, strict=True):
        torch.testing.assert_close(
            y, torch.conv2d(x, layer.weight, layer.bias, padding=1), atol=1e-4, rtol=1e-4
        )
    convtune.release_memory()
    assert convtune.stats().arena_bytes == 0


def test_the_other_layout_can_win(gpu):
    case = Case((4, 64, 14, 14), (64, 16, 3, 3), padding=1, groups=4, dtype=torch.float16)
    # Only a staged plan has launched a transposing copy since the run before.
    launches = [0]

    def clock(run):
        launches.append(gpu.counters().launches["transfer_transposed"])
        return 1e-4 if launches[-1] >= launches[-2] + 2 else 3e-3

    gpu.set_clock(clock)
    # The real cuDNN takes real time to build plans, and this one is tried last.
    case.check(max_search_seconds=100)
    assert ["other layout" in choice.engine for choice in convtune.choices()] == [True] * 3


def test_torchs_depthwise_kernel_enters_the_race(gpu):
    type(gpu).torch_depthwise = True
    gpu.set_clock(lambda run: 1e-3)
    Case((4, 16, 14, 14), (16, 1, 3, 3), padding=1, groups=16).check()
    assert [choice.engine for choice in convtune.choices()] == ["torch"] * 3


def test_a_misaligned_view_is_staged_onto_tensor_cores(gpu):
    case = Case((4, 64, 14, 14), (64, 64, 1, 1), dtype=torch.float16, last=True)
    x, w = case.tensors()
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype)[1:].as_strided(x.shape, x.stride()).copy_(x)
    y = conv2d(shifted, w, options={"cudnn_conv_algo_search": "HEURISTIC"})
    [choice] = convtune.choices()
    assert choice.tensor_cores and "staged" in choice.engine
    torch.testing.assert_close(y.float(), torch.conv2d(x.float(), w.float()), atol=2e-2, rtol=2e-3)
