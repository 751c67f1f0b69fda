"""The decoder's pool over twenty decodes of three sizes, beside what the system says (Linux)."""

import re
from pathlib import Path

import psutil
import torch

import labkit
from labkit.vae.files.models import seeded_vae

SIDES = (128, 192, 256)


def huge_page_advised_bytes() -> int:
    """What is resident in the mappings that look like the pool's heaps."""
    found = re.findall(
        r"(?s)\nRss: +(\d+) kB.*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text()
    )
    return 1024 * sum(int(size) for size, flags in found if "hg" in flags.split())


decoder = labkit.Decoder(seeded_vae())
decoder(torch.randn(1, 4, 1, 1))  # packs the weights
heaps_before, process_before = huge_page_advised_bytes(), psutil.Process().memory_info().rss
for index in range(20):
    side = SIDES[index % 3] // 8
    decoder(torch.randn(1, 4, side, side))
print(decoder.stats()["pool"])
print(f"resident in heaps: {(huge_page_advised_bytes() - heaps_before) / 2**20:.1f} MiB more")
print(
    f"in the process: {(psutil.Process().memory_info().rss - process_before) / 2**20:.1f} MiB more"
)
