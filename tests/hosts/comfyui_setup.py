"""Imports a real ComfyUI, and draws weights for it. As a script, it starts the server."""

import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

# ComfyUI imports these for other models, and PyPI has none to match a CPU build of torch.
_UNUSED = {
    "torchvision": ("ops", "transforms", "transforms.functional"),
    "torchaudio": ("functional", "transforms"),
}


def prepare(folder):
    import transformers.modeling_utils  # noqa: F401  (it looks for them once, and must find none)

    for package, modules in _UNUSED.items():
        try:
            importlib.import_module(package)
        except (ImportError, OSError, RuntimeError):
            for name in (package, *(f"{package}.{module}" for module in modules)):
                sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    sys.path.insert(0, str(folder))


def load(folder, *flags):
    """ComfyUI's `nodes`, as under these command-line flags."""
    prepare(folder)
    import comfy.options

    comfy.options.enable_args_parsing()
    arguments, sys.argv = sys.argv, ["main.py", *flags]
    try:
        return importlib.import_module("nodes")
    finally:
        sys.argv = arguments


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
    prepare(".")
    runpy.run_path("main.py", run_name="__main__")
