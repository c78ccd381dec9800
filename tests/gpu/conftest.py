import pytest
import torch


@pytest.fixture(autouse=True)
def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    yield
    torch.cuda.synchronize()
