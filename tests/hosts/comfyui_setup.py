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
