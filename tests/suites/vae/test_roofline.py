"""labkit's decode takes Winograd's way, and does fewer products than are counted."""

import pytest
import torch
from helpers import result, small_vae

import labkit
from labkit import devices
from labkit.bench.runner import table
from labkit.suites.convolution.work import conv_work
from labkit.timing import roofline

CEILINGS = roofline.Ceilings("float32", 1e11, 1e12, 1e12)


@pytest.mark.parametrize(("times_the_ceiling", "is_flagged"), [(1.44, False), (5, True)])
def test_a_cpu_decodes_floor_allows_for_winograd_and_no_more(
    tmp_path, monkeypatch, times_the_ceiling, is_flagged
):
    monkeypatch.setattr(roofline, "ceilings", lambda *_: CEILINGS)
    small_vae((16,)).save_pretrained(tmp_path)
    suite = labkit.suites.decode(sizes="8x8", checkpoint=tmp_path, device="cpu", quick=True)
    work = dict(suite.run().iloc[1][["flops", "floor_s"]])
    direct_s = work["flops"] / CEILINGS.flops_per_s
    times_s = {"diffusers": 2 * direct_s, "labkit": direct_s / times_the_ceiling}
    rows = [result(t, variant=name, baseline="diffusers", **work) for name, t in times_s.items()]
    warnings = " ".join(labkit.compare(table(rows), "diffusers", "labkit").warnings)
    assert ("work may have been skipped" in warnings) == is_flagged
    assert (work["floor_s"] > times_s["labkit"]) == is_flagged


def test_a_gpus_floor_allows_for_winograd_and_tf32_counts_each_flop_once(monkeypatch):
    monkeypatch.setattr(devices, "is_rocm", lambda: False)
    monkeypatch.setattr(roofline, "_bytes_per_s", lambda *_: 1e12)
    monkeypatch.setattr(roofline, "_flops_per_s", lambda _, dtype, __: {torch.float16: 8e3}[dtype])
    gpu = torch.device("cuda", 0)
    cases = (torch.float16, False, 1), (torch.float32, False, 2), (torch.float16, True, 0.25)
    for dtype, winograd, floor_s in cases:
        work = conv_work(8e3, 1, dtype, gpu, winograd=winograd)
        assert work.flops == 8e3
        assert roofline.floor_s(work, roofline.ceilings(work, gpu, "warm")) == floor_s
