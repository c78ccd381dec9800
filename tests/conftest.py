import pytest
import torch

import convtune
from convtune._options import ARENA_OPTIONS, NAMES


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    convtune.disable()
    convtune.configure(**dict.fromkeys(NAMES + ARENA_OPTIONS))
    convtune.cache.clear()
    convtune.release_memory()


@pytest.fixture
def gpu(monkeypatch):
    """While it is in use, convolutions of CPU tensors run on the simulated device."""
    import simulated

    gpu = simulated.shared_gpu()
    gpu.restart()
    monkeypatch.setattr(simulated.backends, "backend_for", gpu.backend)
    simulated.forget_layers()
    yield gpu
    violations = gpu.violations()
    gpu.reset()
    convtune.release_memory()
    simulated.forget_layers()
    assert violations + gpu.violations() == []


@pytest.fixture(params=["cpu", "simulated"])
def device(request):
    """Runs a test on the CPU's engines, and again on the simulated device."""
    if request.param == "simulated":
        request.getfixturevalue("gpu")
    return request.param
