"""Every family, in both directions, is held to every guarantee. A new one adds a line to VAES."""

import copy
import functools
from typing import NamedTuple

import pytest
import torch
from helpers import (
    SHALLOW_FAMILIES,
    added_bytes,
    by_diffusers,
    least_bytes,
    make_seamless,
    relative_error,
    small_causal_vae,
    small_family,
    small_vae,
)
from torch import nn

import labkit
from labkit.vae.direction import DECODE, ENCODE, Direction
from labkit.vae.families.diffusers_vae import graph_of, numbers
from labkit.vae.families.lookup import FAMILIES
from labkit.vae.graph.network import INPUT
from labkit.vae.graph.ops.elementwise import SoftClamp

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
    **{
        name: functools.partial(small_family, name, **config)
        for name, config in SHALLOW_FAMILIES.items()
    },
}


class Half(NamedTuple):
    """One direction of one VAE."""

    vae: nn.Module
    direction: Direction
    frames: int | None  # latent frames, for a video VAE

    @property
    def method(self):
        return self.direction.method

    @property
    def kind(self):
        return labkit.Decoder if self.direction == DECODE else labkit.Encoder

    @property
    def network(self):
        return getattr(self.vae, self.direction.network)

    def input(self, items, height, width):
        """For a latent of this size. Pixels get the rows, columns and frames that hosts drop."""
        graph = graph_of(self.vae, self.direction)
        time = [graph.frames(INPUT, self.frames)] if self.frames else []
        if self.direction == DECODE:
            return torch.randn(items, graph.channels, *time, height, width)
        scale = graph.scales[INPUT]
        rows, columns = (0, 0) if graph.side_multiple > 1 else (scale - 1, 1)
        time = [
            frames + 2 * (graph.frame_step == 4 and "z_dim" in self.vae.config) for frames in time
        ]
        sides = height * scale + rows, width * scale + columns
        return torch.rand(items, graph.channels, *time, *sides) * 2 - 1

    def own(self, x, vae=None):
        return by_diffusers(vae or self.vae, self.direction, x)


def test_every_family_is_in_the_list():
    vaes = [make() for make in VAES.values()]
    assert all(any(map(family.HOSTS["diffusers"].knows, vaes)) for family in FAMILIES)


def exact_in_any_budget(half):
    rows = 24 if type(half.vae).__name__ == "AutoencoderDC" else 9  # its barriers keep much whole
    x = half.input(1, *((2, 24) if (half.frames or 1) > 1 else (rows, 32)))
    expected, original = half.own(x), x.clone()
    whole, least = half.kind(half.vae), least_bytes(half.vae, x, kind=half.kind)
    assert (numbers(whole(x)) - expected).abs().max() < 1e-4
    budget_bytes = (15 * least + whole.stats()["peak_bytes"]) // 16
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
    x = half.input(3, 2 if "LTX2" in type(half.vae).__name__ else 1, 2)  # which reflects a row
    expected = half.own(x)
    for chunk in (1, 2) if half.frames else (None,):
        coder = half.kind(half.vae, chunk=chunk)
        streamed = torch.cat([*map(numbers, coder.stream(x))], 2 if half.frames else 0)
        for result in (numbers(coder(x)), streamed):
            assert (result - expected).abs().max() < 1e-4 and result.shape == expected.shape


def as_close_to_fp32_as_the_host(half):
    size = (2, 3, 4) if half.frames else (4, 6, 8)  # GroupNorm makes a few pixels' errors uneven
    x, narrow = half.input(*size).half(), nn.Module.to(copy.deepcopy(half.vae), torch.float16)
    exact = half.own(x.float())
    # On a CPU the host rounds about as seldom, so on tiny networks either may lead by chance.
    # The host's convolutions also add their bias before they round, which counts for more in
    # networks that have no norms, or whose norms round only once.
    is_lean = not any(hasattr(half.vae, name) for name in ("quant_conv", "post_quant_conv"))
    allowed = (1.25 if is_lean else 1.1) * relative_error(half.own(x, narrow), exact)
    result = numbers(half.kind(narrow)(x))
    assert result.dtype == torch.float16 and relative_error(result, exact) <= allowed
    mixed = numbers(half.kind(half.vae, "mixed")(x))
    assert mixed.dtype == torch.float32 and relative_error(mixed, exact) <= allowed


def an_overflow_is_mended_and_nan_is_named(half):
    x = half.input(2, 2, 2)
    x[1] *= 1e6
    if isinstance(graph_of(half.vae, half.direction).nodes[0].op, SoftClamp):
        next(half.network.parameters()).data *= 1e5  # since no latent could overflow
        x[0] *= 1e-6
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
    [*half.network.parameters()][-1].data += 0.25
    assert (
        relative_error(numbers(coder(x)), half.own(x)) < 1e-4 < relative_error(before, half.own(x))
    )
    stats = coder.stats()
    assert (stats["calls"], stats["fallback"], stats["caches"]["weights"]) == (2, None, 0)
    half.network.register_forward_hook(lambda module, inputs, y: -y)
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
@pytest.mark.parametrize("direction", [DECODE, ENCODE], ids=["decode", "encode"])
@pytest.mark.parametrize("family", VAES)
def test_guarantee(family, direction, guarantee):
    vae = VAES[family]()
    graph = graph_of(vae, direction)
    is_video = graph.links_frames and family != "Qwen-Image"
    for frames in (1, 3) if is_video else (1 if graph.has_time else None,):
        guarantee(Half(copy.deepcopy(vae), direction, frames))
