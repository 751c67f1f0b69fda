"""How far diffusers' and labkit's results are from true fp32, in each dtype of a VAE.

    python benchmarks/quality.py VAE [SIDE]

VAE is a file, a folder or a hub id, or "SD", "Wan 2.1" or "Wan 2.2" for seeded weights. SIDE crops
the photograph. "upcast" is an fp16 VAE cast to fp32, as in SDXL's pipelines, and its true result is
that of the rounded weights. The last column is labkit's error over diffusers'.
"""

import copy
import sys

import torch
from torch import Tensor, nn

import labkit
from labkit import devices
from labkit.suites.vae import photograph
from labkit.suites.vae.image_models import by_engine
from labkit.vae.direction import DECODE, ENCODE, Direction
from labkit.vae.families import diffusers_vae
from labkit.vae.files.models import FAMILIES, load_vae, seeded_family, seeded_vae

CLIP_FRAMES = 5
BLANK_PICTURES = {"black": -1.0, "grey": 0.0, "white": 1.0}
# Of the distribution's mean. A trained encoder magnifies any rounding a hundredfold at a few of its
# pixels, so its whole error is a matter of chance, and the median pixel's says more.
ENCODES = ("encode", "its median")


def own(vae: nn.Module, direction: Direction, x: Tensor) -> Tensor:
    return diffusers_vae.numbers(diffusers_vae.call(vae, direction, x))


def cells(result: Tensor, exact: Tensor, kind: str) -> tuple[float, str]:
    if kind not in ENCODES:
        error = ((result.double() - exact).norm() / exact.norm()).item()
        return error, f"{error:10.2e}{photograph.quality(result, exact).psnr_db:6.1f} dB"
    errors, sizes = (x.chunk(2, 1)[0].norm(dim=1) for x in (result.double() - exact, exact))
    error = (errors.norm() / sizes.norm() if kind == "encode" else (errors / sizes).median()).item()
    return error, f"{error:10.2e}{'':9}"


@torch.no_grad()
def main(name: str, side: str | None = None) -> None:
    device = devices.resolve(None)
    torch.manual_seed(0)
    with device:
        seeded = seeded_vae() if name == "SD" else None
        seeded = seeded_family(name) if name in FAMILIES else seeded
    wide = nn.Module.to(seeded or load_vae(name), device, torch.float32)
    graph = diffusers_vae.graph_of(wide)
    pixels = photograph.pixels(max(graph.scales.values()), device, side=side and int(side))
    if graph.has_time:  # a slow pan
        pixels = torch.stack([pixels.roll(frame, 3) for frame in range(CLIP_FRAMES)], 2)
    with devices.fp32_as(device, "ieee"):
        latents = photograph.hard_latents(wide.encode(pixels).latent_dist.mode())
        for kind, level in BLANK_PICTURES.items():
            latents[kind] = wide.encode(torch.full_like(pixels, level)).latent_dist.mode()
    cases = {kind: (DECODE, z) for kind, z in latents.items()}
    cases |= dict.fromkeys(ENCODES, (ENCODE, pixels))

    def true_results(vae: nn.Module) -> dict[str, Tensor]:
        with devices.fp32_as(device, "ieee"):
            return {kind: own(vae, *case) for kind, case in cases.items()}

    def cast(vae: nn.Module, dtype: torch.dtype) -> nn.Module:
        return nn.Module.to(copy.deepcopy(vae), dtype)

    print(f"{devices.name(device)}, {name}, {pixels.shape[-1]}×{pixels.shape[-2]}")
    print(f"{'VAE':8}{'input':11}{'diffusers':>19}{'labkit':>19}{'retries':>9}{'ratio':>7}")
    exact, half = true_results(wide), cast(wide, torch.float16)
    vaes = {"bf16": cast(wide, torch.bfloat16), "fp16": half, "fp32": wide}
    for label, vae in (vaes | {"upcast": cast(half, torch.float32)}).items():
        if label == "upcast":
            exact = true_results(vae)
        coders = {DECODE: labkit.Decoder(vae), ENCODE: labkit.Encoder(vae)}
        for kind, (direction, x) in cases.items():
            coder, x = coders[direction], x.to(vae.dtype)
            before = coder.stats()["retries"]["overflow"]
            theirs, their_text = cells(own(vae, direction, x), exact[kind], kind)
            ours, our_text = cells(by_engine(coder, x), exact[kind], kind)
            retries = coder.stats()["retries"]["overflow"] - before
            ratio = f"{ours / theirs:.2f}" if theirs > 0 else ""
            print(f"{label:8}{kind:11}{their_text}{our_text}{retries:9}{ratio:>7}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
