"""`profile.ops` as a widget. test_model_notebook.py clicks through it in JupyterLab."""

import pytest
import torch
from widgets import buttons, text, words

import labkit
from labkit.ui.studies.op_table import _OpTable

pytestmark = pytest.mark.filterwarnings("ignore:This (trace|profile) has no")


def shown(profile):
    table = _OpTable(profile, profile.ops)
    return words(text(table)), {b.description for b in buttons(table) if b.layout.display is None}


def test_only_ops_with_shapes_offer_a_suite(tmp_path):
    x = torch.ones(64, 64)
    said, offered = shown(labkit.profile(x.neg, "cpu").by("bytes"))
    assert "by self bytes allocated" in said and "16.0 KiB" in said and offered == {"Open suite"}

    with torch.profiler.profile() as profiler:
        x.neg()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    said, offered = shown(labkit.read_profile(tmp_path / "trace.json"))
    assert "aten::neg" in said and not offered

    said, offered = shown(labkit.profile(lambda: None, "cpu"))
    assert "0 ops" in said and not offered
