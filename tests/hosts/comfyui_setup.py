"""Sets up a real ComfyUI, and draws weights for it. It must come before torch is imported.

As a script, it takes `serve` or `test`, ComfyUI's folder, and its flags.
"""

import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

# ComfyUI imports these for other models, and PyPI has none to match a CPU build of torch.
_UNUSED = {
    "torchvision": ("ops", "transforms", "transforms.functional"),
    "torchaudio": ("functional", "transforms"),
}
# Shallow versions of LTX, and a narrow HunyuanVideo 1.5.
STACK, HALVING = ["res_x", 1], ["compress_all", 1]
NARROWING = ["compress_all", {"residual": True, "multiplier": 2}]
STRIDED = [STACK, HALVING, ["res_x_y", 1], STACK, HALVING, STACK, HALVING, STACK, STACK]
FOLDING = [STACK] + [
    block
    for axes in ("space", "time", "all", "all")
    for block in ([f"compress_{axes}_res", {"multiplier": 1}], STACK)
]
NARROWING_DECODER = {"decoder_blocks": [STACK, *[NARROWING, STACK] * 3]}
# If the config names no padding, ComfyUI's decoder reflects, and diffusers' LTX-Video adds zeros.
ZEROS = {"spatial_padding_mode": "zeros"}
LTX = {
    "0.9.0": ZEROS | {"blocks": STRIDED},
    "0.9.1": ZEROS | NARROWING_DECODER | {"encoder_blocks": STRIDED, "timestep_conditioning": True},
    "0.9.5": ZEROS | NARROWING_DECODER | {"encoder_blocks": FOLDING, "timestep_conditioning": True},
    "2": NARROWING_DECODER | {"encoder_blocks": FOLDING},
    "2, causal": NARROWING_DECODER | {"encoder_blocks": FOLDING, "causal_decoder": True},
}
HUNYUAN = {"block_out_channels": [8, 8, 16, 64, 64], "num_res_blocks": 1}


def prepare(folder, flags):
    for package in [package for package in _UNUSED if not find_spec(package)]:
        import transformers.modeling_utils  # noqa: F401  (it looks once, and must find neither)

        for name in (package, *(f"{package}.{module}" for module in _UNUSED[package])):
            sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    sys.path.insert(0, str(folder))
    sys.argv = ["main.py", *flags]


def load(folder, flags):
    """As under these flags, with no server. On a GPU: with its allocator and dynamic VRAM."""
    prepare(folder, flags)
    importlib.import_module("comfy.options").enable_args_parsing()
    for name in ["nodes"] if "--cpu" in flags else ["cuda_malloc", "main"]:
        importlib.import_module(name)


def randomized(module):
    from torch.nn import Linear

    # Under dynamic VRAM, a linear layer has no weights until a file gives it some.
    for layer in module.modules():
        if isinstance(layer, Linear) and layer.weight is None:
            has_bias = layer.comfy_need_lazy_init_bias
            Linear.__init__(layer, layer.in_features, layer.out_features, has_bias)
    for name, weight in module.state_dict().items():
        if weight.ndim > 1 and not name.endswith("gamma"):
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif name.endswith(("bias", "running_mean")):
            weight.normal_(0, 0.2)
        elif weight.is_floating_point():
            weight.uniform_(0.5, 1.5)
    return module.state_dict()


def sd_weights(channels=4, width=32, **more):
    from comfy.ldm.models import autoencoder

    config = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3}
    config |= {"out_ch": 3, "ch": width, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    config |= {"attn_resolutions": [], "dropout": 0.0, **more}
    return randomized(autoencoder.AutoencoderKL(ddconfig=config, embed_dim=channels))


def ltx_config(settings):
    config = {"dims": 3, "latent_channels": 128, "norm_layer": "pixel_norm", "patch_size": 4}
    return config | {"latent_log_var": "uniform", **settings}


def hunyuan_weights(**sizes):
    import torch
    from comfy.ldm.hunyuan_video.vae_refiner import Decoder, Encoder

    sizes |= {"z_channels": 32, "in_channels": 3, "out_channels": 3}
    sizes |= {"ffactor_spatial": 16, "ffactor_temporal": 4}
    halves = torch.nn.ModuleDict({"encoder": Encoder(**sizes), "decoder": Decoder(**sizes)})
    # Newer versions build layers that they never use, and that the published file lacks.
    return {name: each for name, each in randomized(halves).items() if "temb_proj" not in name}


if __name__ == "__main__":
    job, folder, *flags = sys.argv[1:]
    if job == "serve":
        prepare(folder, flags)
        runpy.run_path(f"{folder}/main.py", run_name="__main__")
    else:
        load(folder, flags)
        import pytest

        options = ["-q", "-p", "no:cacheprovider", "-o", "pythonpath=. tests"]
        files = sorted(Path(__file__).parent.glob("inside_comfyui*.py"))
        sys.exit(pytest.main([*options, *map(str, files)]))
