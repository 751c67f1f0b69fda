import math
import sys
from types import SimpleNamespace

import pytest
import torch

from labkit.timing.gpu.card import AmdCard, open_card


@pytest.mark.parametrize(
    ("info", "mhz"),
    [({"clk": 2100}, 2100), ({"cur_clk": 900}, 900), ({"clk": "N/A"}, math.nan), ({}, math.nan)],
)
def test_amdsmis_forms_of_a_clock(monkeypatch, info, mhz):
    library = SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf=lambda address: address,
        amdsmi_get_clock_info=lambda handle, kind: info,
        AmdSmiClkType=SimpleNamespace(GFX=0),
        AmdSmiException=OSError,
    )
    monkeypatch.setitem(sys.modules, "amdsmi", library)
    assert AmdCard("0000:03:00.0").clock_mhz() == pytest.approx(mhz, nan_ok=True)


@pytest.mark.gpu
def test_the_real_card_answers():
    card = open_card(torch.device("cuda", 0))
    assert card.driver() and card.clock_mhz() > 0
    assert isinstance(card.throttle_reasons(), tuple)
