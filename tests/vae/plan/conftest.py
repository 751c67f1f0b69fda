import pytest
import torch


@pytest.fixture(autouse=True)
def _several_threads():
    """Each thread has scratch memory of its own, which a budget must cover."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(2, threads))
    yield
    torch.set_num_threads(threads)
