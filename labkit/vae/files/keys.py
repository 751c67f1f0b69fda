"""The original names of a VAE's weights, which ComfyUI shares, as diffusers has them."""

import re
from collections.abc import Callable, Collection

_Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

_INDEX = r"(\d{1,4})"
_ATTENTION = {
    **{"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0", "norm": "group_norm"},
    # diffusers' own, in files from before 0.17
    **{"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"},
}
_RESIDUAL = {"0": "norm1", "2": "conv1", "3": "norm2", "6": "conv2"}


def of_images(names: Collection[str]) -> dict[str, str]:
    """Each name as it is in `AutoencoderKL`. Those that are already so stay."""
    last = max(indices(names, rf"decoder\.up\.{_INDEX}\."), default=0)  # it counts from the finest
    rules: _Rules = [
        (r"^(?:de|en)coder\.(?=(?:post_)?quant_conv\.)", ""),
        (r"\.mid\.block_([12])\.", lambda m: f".mid_block.resnets.{int(m[1]) - 1}."),
        (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
        (r"(?<=\.attentions\.0\.)\w+", lambda m: _ATTENTION.get(m[0], m[0])),
        (rf"^decoder\.up\.{_INDEX}\.", lambda m: f"decoder.up_blocks.{last - int(m[1])}."),
        (r"^encoder\.down\.", "encoder.down_blocks."),
        (r"\.block\.", ".resnets."),
        (r"\.(up|down)sample\.", r".\1samplers.0."),
        (r"\.nin_shortcut\.", ".conv_shortcut."),
        (r"\.norm_out\.", ".conv_norm_out."),
    ]
    return _renamed(names, rules)


def of_clips(names: Collection[str]) -> dict[str, str]:
    """The same for `AutoencoderKLWan`."""
    # Wan 2.1 numbers its blocks straight through, and an upsampler ends each level.
    per_level = 1 + min(indices(names, rf"decoder\.upsamples\.{_INDEX}\.resample\."), default=9999)
    nested = rf"\.(up|down)samples\.{_INDEX}\.\1samples\."  # Wan 2.2 has a list for each level
    resamples = r"(?=resample\.|time_conv\.)"

    def flat(match: re.Match[str]) -> str:
        level, block = divmod(int(match[1]), per_level)
        layer = "upsamplers.0" if block + 1 == per_level else f"resnets.{block}"
        return f".up_blocks.{level}.{layer}."

    rules: _Rules = [
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"^(decoder|encoder)\.conv1\.", r"\1.conv_in."),
        (r"\.middle\.1\.", ".mid_block.attentions.0."),
        (r"\.middle\.([02])\.", lambda m: f".mid_block.resnets.{int(m[1]) // 2}."),
        (rf"{nested}\d+\.{resamples}", r".\1_blocks.\2.\1sampler."),
        (nested, r".\1_blocks.\2.resnets."),
        (rf"\.upsamples\.{_INDEX}\.", flat),
        (r"\.downsamples\.", ".down_blocks."),  # which diffusers also numbers straight through
        (r"\.residual\.([0236])\.", lambda m: f".{_RESIDUAL[m[1]]}."),
        (r"\.shortcut\.", ".conv_shortcut."),
        (r"\.head\.0\.", ".norm_out."),
        (r"\.head\.2\.", ".conv_out."),
    ]
    return _renamed(names, rules)


def indices(names: Collection[str], pattern: str) -> set[int]:
    return {int(match[1]) for name in names if (match := re.match(pattern, name))}


def _renamed(names: Collection[str], rules: _Rules) -> dict[str, str]:
    def renamed(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {name: renamed(name) for name in names}
