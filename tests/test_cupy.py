"""convtune.cupy on the simulated device."""

import dataclasses
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import convtune
import fake_cupy
from cases import TOLERANCES, Case, error_of, random_case
from convtune import _devices
from convtune.cupy import conv, conv_backward_data, conv_backward_filter

EXAMPLE = Path(__file__).parents[1] / "examples" / "with_cupy.py"


@pytest.fixture
def cupy(gpu, monkeypatch):
    module = fake_cupy.make(gpu)
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(_devices, "gpu", gpu.places.__getitem__)
    return module


def to_cupy(cupy, tensor, last=False):
    if last:
        return np.moveaxis(cupy.asarray(tensor.movedim(1, -1).numpy()), -1, 1)
    return cupy.asarray(tensor.numpy())


def test_all_directions_agree_with_torch(cupy):
    for seed in range(20):
        case = random_case(seed, transposed=False)
        if case.dtype == torch.bfloat16:
            case = dataclasses.replace(case, dtype=torch.float16)
        exact = case.exact()
        grad = torch.randn(exact[0].shape, generator=torch.Generator().manual_seed(2))
        x, w, dy = (to_cupy(cupy, t, case.last) for t in (*case.tensors(), grad.to(case.dtype)))
        arguments = (
            case.stride,
            case.padding,
            case.dilation,
            case.groups,
            {"max_workspace": 2**14},
        )
        found = (
            conv(x, w, None, *arguments),
            conv_backward_data(dy, w, x.shape, *arguments),
            conv_backward_filter(x, dy, w.shape, *arguments),
        )
        for array, wanted in zip(found, exact, strict=True):
            assert (
                error_of(torch.from_numpy(np.asarray(array)), wanted) <= TOLERANCES[case.dtype]
            ), seed
    assert convtune.stats().peak_workspace_bytes <= 2**14


def test_bias_views_layout_and_stream(cupy, gpu):
    x, w, bias = torch.randn(2, 8, 9, 18), torch.randn(4, 8, 3, 3), torch.randn(4)
    cupy.stream.ptr = gpu.create_stream()
    y = conv(
        to_cupy(cupy, x)[..., ::2], to_cupy(cupy, w, last=True), to_cupy(cupy, bias), padding="same"
    )
    wanted = torch.conv2d(x[..., ::2], w, bias, padding=1)
    torch.testing.assert_close(torch.from_numpy(np.asarray(y)), wanted, atol=1e-4, rtol=1e-4)
    assert y.strides[1] == 4
    assert {run.stream for run in gpu.executions()} == {cupy.stream.ptr}
    assert conv(to_cupy(cupy, x[:0]), to_cupy(cupy, w)).shape == (0, 4, 7, 16)


def test_the_cache_is_shared_with_torch_but_not_torchs_kernel(cupy, gpu):
    type(gpu).torch_depthwise = True
    gpu.set_clock(lambda run: 1e-3)
    x, w = Case((4, 16, 14, 14), (16, 1, 3, 3)).tensors()
    options = {"use_tf32": True}
    convtune.functional.conv2d(x, w, groups=16, options=options)
    searches = convtune.stats().searches
    conv(to_cupy(cupy, x), to_cupy(cupy, w), groups=16, options=options)
    assert convtune.stats().searches == searches
    assert [c.engine[:5] for c in convtune.choices()] == ["torch", "cudnn"]


def test_a_graphs_workspace_is_not_given_back_to_the_pool(cupy, gpu):
    x, w = (to_cupy(cupy, t) for t in Case((4, 32, 16, 16), (32, 32, 3, 3)).tensors())
    wanted = conv(x, w, options={"use_tf32": True})
    cupy.stream = types.SimpleNamespace(ptr=gpu.create_stream(), is_capturing=lambda: True)
    gpu.begin_capture(cupy.stream.ptr)
    # The strided weight is copied, and the graph needs that copy too.
    y = conv(x, np.repeat(w, 2, axis=-1)[..., ::2], options={"use_tf32": True})
    gpu.replay(gpu.end_capture(cupy.stream.ptr))
    assert gpu.executions()[-1].workspace_bytes > 0
    np.testing.assert_array_equal(y, wanted)


def test_bad_arguments_get_clear_errors(cupy):
    x, w = cupy.zeros((2, 3, 8, 8), "float32"), cupy.zeros((4, 3, 3, 3), "float32")
    for call, message in [
        (lambda: conv(np.zeros(x.shape), w), "takes CuPy arrays"),
        (lambda: conv(x, w.astype("float64")), r"dtypes \['float32', 'float64'\]"),
        (lambda: conv(x.astype("int32"), w.astype("int32")), "one of the dtypes"),
        (lambda: conv(x[:, :2], w), r"input \(2, 2, 8, 8\), weight \(4, 3, 3, 3\)"),
        (lambda: conv(x, w, stride=0), "stride 0"),
        (lambda: conv(x, w, w), "bias"),
        (lambda: conv_backward_data(x, w, x.shape), r"would be \(2, 4, 6, 6\)"),
        (lambda: conv_backward_filter(x, x, 3), "sequence of integers"),
        (lambda: conv(x, w, padding=2**62), "overflow"),
    ]:
        with pytest.raises(convtune.Error, match=message):
            call()


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(convtune.Error, match="cu12 or cu13 extra"):
        conv(None, None)


def test_the_example_runs_without_importing_torch(gpu):
    script = f"""
import runpy, sys
import fake_cupy
from convtune import _libraries
from sim import Simulator, wheels

simulator = Simulator({gpu.path!r}, wheels.find("lib/libcudnn.so.9"))
sys.modules["cupy"] = fake_cupy.make(simulator)
find = _libraries.find
_libraries._DRIVER = simulator.path
_libraries.find = lambda stem: simulator.path if stem == "cudnn" else find(stem)
runpy.run_path({str(EXAMPLE)!r})
assert "torch" not in sys.modules and not simulator.violations()
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, text=True
    )
    assert "an inner element: 144.0" in output and "backward_filter" in output
