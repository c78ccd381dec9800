import pytest
import torch

pytest.register_assert_rewrite("dropin.common")


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are tiny, and a team of threads stalls on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
