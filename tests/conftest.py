import convtune
import pytest
import torch
from convtune._options import ARENA_OPTIONS, NAMES


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    convtune.disable()
    convtune.configure(**dict.fromkeys(NAMES + ARENA_OPTIONS))
    convtune.cache.clear()
    convtune.release_memory()
