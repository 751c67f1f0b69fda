from types import SimpleNamespace

import pytest
import torch

from labkit.memory import free

GIB = 2**30


@pytest.fixture(autouse=True)
def _machine(tmp_path, monkeypatch):
    monkeypatch.setattr(free, "_CGROUPS", tmp_path)
    monkeypatch.setattr(free.psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * GIB))


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize(
    ("limit", "expected"), [(4 * GIB, 2 * GIB), (2**63, 8 * GIB), ("max", 8 * GIB)]
)
def test_a_containers_limit_counts_but_its_page_cache_does_not(tmp_path, version, limit, expected):
    folder, limit_name, usage_name, prefix = free._CGROUP_FILES[version]
    (folder := tmp_path / folder).mkdir(exist_ok=True)
    (folder / limit_name).write_text(f"{limit}\n")
    (folder / usage_name).write_text(f"{3 * GIB}\n")
    (folder / "memory.stat").write_text(
        f"anon 5\n{prefix}inactive_file {GIB - 7}\n{prefix}active_file 7\n"
    )
    assert free.free_bytes(torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("integrated", "fraction", "expected_gib"), [(0, 1.0, 41), (1, 1.0, 9), (0, 0.25, 14)]
)
def test_free_memory_of_a_card_an_apu_and_a_capped_process(
    monkeypatch, integrated, fraction, expected_gib
):
    answers = {
        "get_device_properties": SimpleNamespace(is_integrated=integrated),
        "mem_get_info": (40 * GIB, 64 * GIB),
        "memory_allocated": 2 * GIB,
        "memory_reserved": 3 * GIB,
        "get_per_process_memory_fraction": fraction,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert free.free_bytes(torch.device("cuda", 0)) == expected_gib * GIB
