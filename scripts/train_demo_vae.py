"""Train the demo VAE on scikit-image's photographs. It needs `pip install scikit-image`.

python scripts/train_demo_vae.py data/demo-vae
"""

import math
import random
import sys

import diffusers
import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

# By how often each is drawn. The rocket, which the tiling notebook shows, is left out.
PHOTOGRAPHS = {
    "astronaut": 5, "coffee": 5, "chelsea": 3, "camera": 3, "immunohistochemistry": 1,
    "hubble_deep_field": 1, "retina": 1, "brick": 1, "grass": 0.5, "gravel": 0.5,
}  # fmt: skip
WIDTHS = (16, 32, 64, 64)
# (steps, batch, side, crops along a side). A small crop is often flat, and GroupNorm then takes its
# colour away. So they come in mosaics, and only the last steps see photographs as they are.
STAGES = ((5000, 6, 64, 2), (1000, 3, 128, 2), (900, 3, 160, 1))
PEAK_RATE, WARM_STEPS = 1e-3, 100
KL_WEIGHT = 1e-5


def load(name: str) -> Tensor:
    pixels = torch.from_numpy(getattr(skimage.data, name)().copy()) / 127.5 - 1
    return pixels.expand(3, -1, -1) if pixels.ndim == 2 else pixels.permute(2, 0, 1)


def crop(photograph: Tensor, side: int) -> Tensor:
    """Zoomed, turned and recoloured, since ten photographs hold few colours."""
    _, height, width = photograph.shape
    span = min(height, width, round(side * random.uniform(0.8, 2.5)))
    top, left = random.randint(0, height - span), random.randint(0, width - span)
    part = photograph[None, :, top : top + span, left : left + span]
    part = F.interpolate(part, side, mode="bilinear", antialias=True)[0]
    part = part.rot90(random.randrange(4), (1, 2))[torch.randperm(3)]
    return (part * random.uniform(0.5, 1.1) + 0.15 * torch.randn(3, 1, 1)).clamp(-1, 1)


def mosaic(photographs: list[Tensor], side: int, count: int) -> Tensor:
    chosen = random.choices(photographs, list(PHOTOGRAPHS.values()), k=count**2)
    crops = torch.stack([crop(photograph, side // count) for photograph in chosen])
    return crops.unflatten(0, (count, count)).permute(2, 0, 3, 1, 4).reshape(3, side, side)


@torch.no_grad()
def untrained() -> diffusers.AutoencoderKL:
    """Near the identity, so that a blurred picture gets through from the first step."""
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(WIDTHS),
        up_block_types=("UpDecoderBlock2D",) * len(WIDTHS),
        block_out_channels=WIDTHS,
        layers_per_block=1,
        latent_channels=16,
        norm_num_groups=4,
        sample_size=512,
        scaling_factor=1.0,
    )
    for name, layer in vae.named_modules():
        if name.endswith(("conv2", "to_out.0")):
            layer.weight.zero_()
        elif name.endswith(("samplers.0.conv", "shortcut", "quant_conv")):
            noise = 0.3 * layer.weight
            nn.init.dirac_(layer.weight).add_(noise)
        elif name.endswith("conv_in"):
            layer.bias.normal_(0, 1.5)  # a fixed yardstick for the norms
    vae.quant_conv.bias[16:] = -8  # the latent's log variance
    return vae


def train() -> diffusers.AutoencoderKL:
    random.seed(0)
    torch.manual_seed(0)
    photographs = [load(name) for name in PHOTOGRAPHS]
    vae = untrained().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.98), fused=True)
    sizes = [size for steps, *size in STAGES for _ in range(steps)]
    for step in (bar := trange(len(sizes), mininterval=20)):
        batch, side, count = sizes[step]
        images = torch.stack([mosaic(photographs, side, count) for _ in range(batch)])
        posterior = vae.encode(images.contiguous(memory_format=torch.channels_last)).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        error = F.smooth_l1_loss(decoded, images, beta=0.1)
        (error + KL_WEIGHT * posterior.kl().mean() / posterior.mean[0].numel()).backward()
        nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
        decay = (1 + math.cos(math.pi * step / len(sizes))) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(decay, (step + 1) / WARM_STEPS)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(error=error.item(), refresh=False)
    return vae.to(memory_format=torch.contiguous_format).eval()


if __name__ == "__main__":
    trained, held_out = train(), load("rocket")[None, :, :424]
    trained.save_pretrained(sys.argv[1])
    with torch.no_grad():
        squared = (trained(held_out).sample.clamp(-1, 1) - held_out).square().mean()
    print(f"The rocket comes back at {10 * math.log10(4 / squared):.1f} dB")
