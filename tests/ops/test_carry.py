import pytest
import torch

from labkit.ops.carry import exchange_rows


@pytest.mark.parametrize(
    ("carried", "new", "zeros"), [(2, 5, 0), (2, 5, 1), (3, 1, 0), (3, 1, 1), (2, 0, 1), (1, 2, 3)]
)
def test_a_strip_takes_its_carry_and_leaves_the_next(device, dtype, carried, new, zeros):
    strip = torch.randn(1, carried + new + zeros, 35, 31, device=device).to(dtype)
    carry, stop = torch.randn_like(strip[:, :carried]), carried + new
    expected = torch.cat([carry, strip[:, carried:stop], torch.zeros_like(strip[:, stop:])], 1)
    strip[:, :carried] = strip[:, stop:] = torch.nan
    exchange_rows(strip, carry, stop)
    assert torch.equal(strip, expected) and torch.equal(carry, expected[:, -carried:])
