"""Every family, in both directions, is held to every guarantee. A new one adds a line to VAES."""

import copy
from typing import NamedTuple

import pytest
import torch
from helpers import (
    added_bytes,
    least_bytes,
    make_seamless,
    relative_error,
    small_causal_vae,
    small_vae,
)
from torch import nn

import labkit
from labkit.vae.families.diffusers_vae import numbers
from labkit.vae.families.lookup import FAMILIES

FLUX_1 = {"latent_channels": 16, "use_post_quant_conv": False, "use_quant_conv": False}
THREE_LEVELS = {"dim_mult": [1, 2, 2], "temperal_downsample": [True, True]}
VAES = {
    "SD": lambda: small_vae((8, 16, 16)),
    "SD, seamless": lambda: make_seamless(small_vae((8, 16))),
    "SD3 and Flux.1": lambda: small_vae((8, 16), **FLUX_1),
    "Flux.2": lambda: small_vae((8, 16), kind="AutoencoderKLFlux2", latent_channels=32),
    "Wan 2.1": lambda: small_causal_vae(**THREE_LEVELS),
    "Wan 2.2": lambda: small_causal_vae("Wan 2.2", **THREE_LEVELS),
    "Qwen-Image": lambda: small_causal_vae("Qwen-Image", **THREE_LEVELS),
}


class Half(NamedTuple):
    """One direction of one VAE."""

    vae: nn.Module
    method: str
    frames: int | None  # latent frames, for a video VAE

    @property
    def kind(self):
        return labkit.Decoder if self.method == "decode" else labkit.Encoder

    @property
    def network(self):
        return getattr(self.vae, f"{self.method}r")

    def input(self, items, height, width):
        """For a latent of this size. Pixels get the rows, columns and frames that hosts drop."""
        config, time = self.vae.config, [self.frames] if self.frames else []
        if self.method == "decode":
            return torch.randn(
                items, config.get("z_dim") or config.latent_channels, *time, height, width
            )
        levels = len(config.get("dim_mult") or config.block_out_channels)
        scale = 2 ** (levels - 1) * (2 if config.get("is_residual") else 1)
        rows, columns = (0, 0) if config.get("is_residual") else (scale - 1, 1)
        time = [4 * frames - 1 for frames in time]
        return torch.rand(items, 3, *time, height * scale + rows, width * scale + columns) * 2 - 1

    def own(self, x, vae=None):
        return numbers(getattr(vae or self.vae, self.method)(x, return_dict=False)[0])


def test_every_family_is_in_the_list():
    vaes = [make() for make in VAES.values()]
    assert all(any(map(family.HOSTS["diffusers"].knows, vaes)) for family in FAMILIES)


def exact_in_any_budget(half):
    x = half.input(1, *((2, 24) if (half.frames or 1) > 1 else (9, 32)))
    expected, original = half.own(x), x.clone()
    whole, least = half.kind(half.vae), least_bytes(half.vae, x, kind=half.kind)
    assert (numbers(whole(x)) - expected).abs().max() < 1e-4
    budget_bytes = (7 * least + whole.stats()["peak_bytes"]) // 8
    coder = half.kind(half.vae, memory_budget=budget_bytes)
    result, peak_bytes = added_bytes(coder, lambda: numbers(coder(x)))
    assert (result - expected).abs().max() < 1e-4 and result.is_contiguous()
    # A distribution also holds three tensors of its own, each half of the moments.
    assert peak_bytes - 2.5 * result.nbytes <= coder.stats()["peak_bytes"] <= budget_bytes
    assert coder.stats()["plan"]["tile"]
    assert torch.equal(x, original)
    with pytest.raises(ValueError, match=f"the least is {least} bytes"):
        half.kind(half.vae, memory_budget=least - 1)(x)


def the_same_in_chunks_streams_and_batches(half):
    x = half.input(3, 1, 2)
    expected = half.own(x)
    for chunk in (1, 2) if half.frames else (None,):
        coder = half.kind(half.vae, chunk=chunk)
        streamed = torch.cat([*map(numbers, coder.stream(x))], 2 if half.frames else 0)
        for result in (numbers(coder(x)), streamed):
            assert (result - expected).abs().max() < 1e-4 and result.shape == expected.shape


def as_close_to_fp32_as_the_host(half):
    x, narrow = half.input(2, 3, 4).half(), nn.Module.to(copy.deepcopy(half.vae), torch.float16)
    exact = half.own(x.float())
    # On a CPU the host rounds about as seldom, so on tiny networks either may lead by chance.
    allowed = 1.1 * relative_error(half.own(x, narrow), exact)
    result = numbers(half.kind(narrow)(x))
    assert result.dtype == torch.float16 and relative_error(result, exact) <= allowed
    mixed = numbers(half.kind(half.vae, "mixed")(x))
    assert mixed.dtype == torch.float32 and relative_error(mixed, exact) <= allowed


def an_overflow_is_mended_and_nan_is_named(half):
    x = half.input(2, 2, 2)
    x[1] *= 1e6
    coder = half.kind(half.vae, "fp16")
    with pytest.warns(
        RuntimeWarning, match=rf"overflowed, so labkit {half.method}d again .*item 1"
    ):
        assert relative_error(numbers(coder(x)), half.own(x)) < 0.01
    x[1] = torch.nan
    with pytest.warns(RuntimeWarning, match=r"input \w+ holds NaN .*item 1"):
        assert relative_error(numbers(coder(x))[:1], half.own(x[:1])) < 0.01
    assert coder.stats()["retries"]["overflow"] == 1


def a_change_shows_in_the_next_call_or_falls_back(half):
    x, coder = half.input(1, 2, 2), half.kind(half.vae)
    before = numbers(coder(x))
    half.network.conv_out.bias.data += 0.25
    assert (
        relative_error(numbers(coder(x)), half.own(x)) < 1e-4 < relative_error(before, half.own(x))
    )
    stats = coder.stats()
    assert (stats["calls"], stats["fallback"], stats["caches"]["weights"]) == (2, None, 0)
    half.network.mid_block.register_forward_hook(lambda module, inputs, y: -y)
    with pytest.warns(UserWarning, match=f"own {half.method}: .*forward hook") as notices:
        results = [coder(x), *coder.stream(x)]
    assert len(notices) == 1 and all(torch.equal(numbers(each), half.own(x)) for each in results)


def accelerate_stands_in(half):
    x = half.input(1, 2, 3)
    expected, handle = half.own(x), labkit.accelerate(half.vae)
    assert (half.own(x) - expected).abs().max() < 1e-4
    stats = handle.stats() if half.method == "decode" else handle.stats()["encode"]
    assert (stats["calls"], stats["fallback"]) == (1, None)


@pytest.mark.parametrize(
    "guarantee",
    [
        exact_in_any_budget,
        the_same_in_chunks_streams_and_batches,
        as_close_to_fp32_as_the_host,
        an_overflow_is_mended_and_nan_is_named,
        a_change_shows_in_the_next_call_or_falls_back,
        accelerate_stands_in,
    ],
)
@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("family", VAES)
def test_guarantee(family, method, guarantee):
    vae = VAES[family]()
    is_video = "z_dim" in vae.config
    for frames in (1, 3) if is_video and family != "Qwen-Image" else (1 if is_video else None,):
        guarantee(Half(copy.deepcopy(vae), method, frames))
