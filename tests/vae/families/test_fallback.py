"""What the engine cannot honour goes to the host's own decode, and never gives another picture."""

import pytest
import torch
from helpers import (
    clip_latent,
    make_seamless,
    preferring,
    relative_error,
    small_causal_vae,
    small_vae,
    unknown_vae,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import labkit
from labkit.vae import sizes
from labkit.vae.families.diffusers_vae import graph_of


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def tile(vae):
    vae.enable_tiling()
    vae.tile_latent_min_size, vae.tile_sample_min_size = 4, 8


CHANGES = {
    "reflect padding": lambda vae: setattr(vae.decoder.conv_in, "padding_mode", "reflect"),
    "forward hook": lambda vae: vae.decoder.mid_block.register_forward_hook(lambda m, x, y: -y),
    "Doubled": lambda vae: setattr(vae.decoder, "conv_out", Doubled(16, 3, 3, padding=1)),
    "ReLU": lambda vae: setattr(vae.decoder, "conv_act", nn.ReLU()),
    "forward has been replaced": lambda vae: setattr(vae.decoder.conv_act, "forward", torch.tanh),
    "scales": lambda vae: setattr(vae.decoder.mid_block.resnets[0], "output_scale_factor", 2),
    "single plain head": lambda vae: setattr(vae.decoder.mid_block.attentions[0], "heads", 2),
    "no bias": lambda vae: setattr(vae.decoder.mid_block.attentions[0].to_v, "bias", None),
    "Fused": lambda vae: vae.fuse_qkv_projections(),
    "tiling": tile,
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_after_the_first_call_falls_back_with_one_notice(cause):
    vae, latent = small_vae(), torch.randn(1, 4, 6, 6)
    decoder = labkit.Decoder(vae)
    decoder(latent)
    CHANGES[cause](vae)
    with pytest.warns(UserWarning, match=cause) as notices:
        images = [decoder(latent), decoder(latent)]
    assert len(notices) == 1 and cause in decoder.stats()["fallback"]
    assert torch.equal(images[1], vae.decode(latent).sample)


def tile_a_clip(vae):
    vae.enable_tiling(16, 16, 8, 8)


def resnet(vae):
    return vae.decoder.up_blocks[1].resnets[0]


CAUSAL_CHANGES = {
    "circular padding": make_seamless,
    "padding or groups": lambda vae: setattr(resnet(vae).conv2, "_padding", (2, 0, 1, 1, 2, 0)),
    "forward hook": lambda vae: resnet(vae).norm2.register_forward_hook(lambda m, x, y: -y),
    "has a bias": lambda vae: setattr(resnet(vae).norm1, "bias", 0.5),
    "ReLU": lambda vae: setattr(vae.decoder, "nonlinearity", nn.ReLU()),
    "not nearest": lambda vae: setattr(
        vae.decoder.up_blocks[0].upsamplers[0].resample[0], "mode", "bilinear"
    ),
    "middle block": lambda vae: vae.decoder.mid_block.attentions.__setitem__(0, None),
    "tiling": tile_a_clip,
}


@pytest.mark.parametrize("cause", CAUSAL_CHANGES)
def test_a_change_to_a_causal_vae_falls_back_with_one_notice(cause):
    vae = small_causal_vae()
    decoder, latent = labkit.Decoder(vae), clip_latent(vae, 2, 3, 3)
    decoder(latent)
    CAUSAL_CHANGES[cause](vae)
    with pytest.warns(UserWarning, match=cause) as notices:
        clips = [decoder(latent), *decoder.stream(latent)]
    assert len(notices) == 1 and cause in decoder.stats()["fallback"]
    assert len(clips) == 2 and torch.equal(clips[1], vae.decode(latent).sample)


@pytest.mark.filterwarnings("ignore:labkit is using")
def test_gradients_flow_and_the_engine_returns_afterwards():
    decoder, latent = labkit.Decoder(small_vae()), torch.randn(1, 4, 2, 2, requires_grad=True)
    decoder(latent).sum().backward()
    assert latent.grad.any() and "gradients" in decoder.stats()["fallback"]
    with torch.no_grad():
        decoder(latent)
    assert decoder.stats()["fallback"] is None


def test_an_unknown_family():
    vae, latent = unknown_vae(), torch.randn(1, 3, 2, 2)
    with pytest.warns(UserWarning, match="no lowering for VQModel"):
        assert relative_error(labkit.Decoder(vae)(latent), vae.decode(latent).sample) == 0


def test_the_counted_work_is_what_pytorch_counts():
    vae, latent = small_vae((16, 32, 32)), torch.randn(1, 4, 4, 4)
    engine = preferring(labkit.Decoder(vae), "folded upsample")._current(latent)[1]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        engine(latent)
    # The counter misses the two in-place products, which are small.
    counted = pytest.approx(counter.get_total_flops(), rel=0.02)
    assert sizes.flops(graph_of(vae), latent.shape) == counted


def test_the_counted_work_of_a_clip_is_a_little_less_than_diffusers():
    vae = small_causal_vae(width=16)
    latent = clip_latent(vae, 9, 2, 2)
    with FlopCounterMode(display=False) as counter:
        vae.decode(latent)
    # diffusers does not fold its upsampling, and runs the first frame's zero taps.
    assert 1 < counter.get_total_flops() / sizes.flops(graph_of(vae), latent.shape) < 1.12
