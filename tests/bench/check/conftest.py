import pytest
import torch
from helpers import small_suite


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture
def judged(where):
    """The rows of one case by variant, with `where` as PyTorch's default device for the inputs."""

    def run(variants, inputs=lambda: torch.randn(256), **options):
        def on_device():
            with torch.device(where):
                return inputs()

        options = {"inputs": on_device, "device": where, "max_time_s": 0.002, **options}
        return small_suite(variants, [{}], **options).run().set_index("variant")

    return run
