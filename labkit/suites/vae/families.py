"""The VAE families as the suites measure them: their sizes, budgets and seeded weights."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from labkit.vae.direction import DECODE, ENCODE, Direction
from labkit.vae.files import models

Size = tuple[int, ...]  # width, height, and for a clip its frames
Settings = Mapping[str, Any]  # of a diffusers config


class Family(NamedTuple):
    gpu_size: Size
    cpu_size: Size
    side: int  # pixels to one of the latent's, along a side
    stretch: int = 1  # the same for frames
    budgets: tuple[str, ...] = ("2GiB", "1GiB")  # small, for a decode of `gpu_size`
    # For a CPU, which at the real widths takes minutes for a few small frames.
    narrow: Settings = MappingProxyType({})
    # For the half that is not measured, where it has widths of its own: weights are slow to draw.
    unused: Mapping[Direction, Settings] = MappingProxyType({})

    def size(self, device: torch.device) -> Size:
        return self.gpu_size if device.type == "cuda" else self.cpu_size

    def fitted(self, size: Size) -> Size:
        """The least that this family takes, from that size up.

        A latent has at least two pixels a side, as reflect padding needs.
        """
        sides = (max(2, -(-length // self.side)) * self.side for length in size[:2])
        frames = (count + (1 - count) % self.stretch for count in size[2:])
        return (*sides, *frames)


def _each_half(encoder: Settings, decoder: Settings) -> dict[Direction, Settings]:
    return {ENCODE: encoder, DECODE: decoder}


SD, WAN = "SD", "Wan 2.1"
# These are told apart by neither class nor layers: Qwen-Image's decoder may load as Wan's.
WAN_KIND = (WAN, "Wan 2.2", "Qwen-Image")

_NARROW = "narrow "
_IMAGE = 1024, 1024, 1
_TINY_WAN = _each_half({"base_dim": 8}, {"decoder_base_dim": 8})
_LTX = _each_half(
    {"block_out_channels": (16, 32, 64, 64)}, {"decoder_block_out_channels": (16, 32, 64, 64)}
)
_LTX_2 = _each_half(
    {"block_out_channels": (32, 64, 128, 256)}, {"decoder_block_out_channels": (32, 64, 128)}
)
_DC_AE = _each_half(
    {"encoder_block_out_channels": (16, 32, 64, 64, 128, 128)},
    {"decoder_block_out_channels": (16, 32, 64, 64, 128, 128)},
)

FAMILIES = {
    SD: Family(_IMAGE, (64, 64, 1), 8, budgets=("2GiB", "0.75GiB")),
    "Qwen-Image 2.1": Family(
        _IMAGE, (128, 128, 1), 16, narrow={"base_dim": 16, "decoder_base_dim": 24}, unused=_TINY_WAN
    ),
    "DC-AE": Family(
        _IMAGE, (256, 256, 1), 32, narrow={**_DC_AE[ENCODE], **_DC_AE[DECODE]}, unused=_DC_AE
    ),
    "TAESD": Family(_IMAGE, (128, 128, 1), 8, budgets=("256MiB", "128MiB")),
    WAN: Family((832, 480, 81), (96, 64, 17), 8, 4, narrow={"base_dim": 16}),
    "Wan 2.2": Family(
        (1280, 704, 61),
        (96, 64, 9),
        16,
        4,
        narrow={"base_dim": 24, "decoder_base_dim": 40},
        unused=_TINY_WAN,
    ),
    "Qwen-Image": Family(_IMAGE, (128, 128, 1), 8, 4, narrow={"base_dim": 16}),
    "LTX-Video": Family(
        (1216, 704, 121),
        (192, 128, 33),
        32,
        8,
        budgets=("6GiB", "3GiB"),
        narrow={**_LTX[ENCODE], **_LTX[DECODE]},
        unused=_LTX,
    ),
    "LTX-2": Family(
        (1280, 704, 121),
        (192, 128, 33),
        32,
        8,
        budgets=("6GiB", "3GiB"),
        # Its encoder's first level is as wide as the latent.
        narrow={**_LTX_2[ENCODE], **_LTX_2[DECODE], "latent_channels": 16},
        unused=_LTX_2,
    ),
    "HunyuanVideo 1.5": Family(
        (848, 480, 33),
        (64, 48, 9),
        16,
        4,
        budgets=("12GiB", "6GiB"),
        narrow={"block_out_channels": (16, 32, 64, 128, 128)},
    ),
}
IMAGE = tuple(name for name, family in FAMILIES.items() if family.stretch == 1)
VIDEO = tuple(name for name in FAMILIES if name not in IMAGE)


def case_name(family: str, device: torch.device) -> str:
    """On a CPU it says that the VAE is narrow, unless the family runs there at its real width."""
    return _NARROW + family if device.type == "cpu" and FAMILIES[family].narrow else family


def is_seeded(name: str) -> bool:
    return name.removeprefix(_NARROW) in FAMILIES


def seeded(name: str, direction: Direction) -> Any:
    """The half that `direction` names has the family's real width, unless the name says narrow."""
    family = name.removeprefix(_NARROW)
    if family == SD:
        return models.seeded_vae()
    narrow = FAMILIES[family].narrow if family != name else {}
    unused = FAMILIES[family].unused.get(ENCODE if direction == DECODE else DECODE, {})
    return models.seeded_family(family, **{**narrow, **unused})


def family_of(vae: Any, *, is_video: bool) -> str:
    """The one whose sizes suit a checkpoint."""
    for name, config in models.FAMILIES.items():
        if config["kind"] == type(vae).__name__ and name not in WAN_KIND:
            return name
    return WAN if is_video else SD
