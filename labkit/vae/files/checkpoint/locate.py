"""Finds a VAE's tensors among a file's, or says what the file holds instead."""

import re

from labkit import text_files
from labkit.errors import InputError
from labkit.vae.files.checkpoint.shapes import UNKNOWN, USE_FOLDER, Entries

# A layer that every VAE has, in some layout, after the prefix that its checkpoint gives it.
_LANDMARKS = [
    re.compile(r"(|.*\.)decoder\.(?:conv_in|conv_in\.conv|conv1|project_in\.main\.conv)\.weight"),
    # TAESD's first block. Each of its halves also comes as a file of its own, with bare numbers.
    re.compile(r"(|.*\.)(?:taesd_)?(?:de|en)coder\.(?:layers\.)?[123]\.conv\.0\.weight"),
    re.compile(r"()[13]\.conv\.0\.weight"),
]
_USUAL_PREFIXES = ("", "first_stage_model.", "vae.")
_ADAPTER = re.compile(r"(?:^|[._])(?:lora|lokr|hada)[._]", re.IGNORECASE)
# What a decode does not depend on: leftovers of training, and a full checkpoint's other models.
_UNUSED = ("loss.", "model_ema.", "model.", "cond_stage_model.", "conditioner.", "text_encoders.")
BATCH_COUNT = ".num_batches_tracked"  # of a batch norm, which only training reads


def of_the_vae(entries: Entries) -> Entries:
    matches = (landmark.fullmatch(name) for name in entries for landmark in _LANDMARKS)
    prefixes = list(dict.fromkeys(match[1] for match in matches if match))
    prefixes = [prefix for prefix in _USUAL_PREFIXES if prefix in prefixes] or prefixes
    if not prefixes:
        raise InputError(_what_else(entries))
    if len(prefixes) > 1:
        named = " and ".join(text_files.quoted(f"{prefix}decoder") for prefix in prefixes[:2])
        raise InputError(f"it holds more than one VAE, such as {named}")
    (prefix,) = prefixes
    inside = {
        name.removeprefix(prefix): entries[name] for name in entries if name.startswith(prefix)
    }
    return {
        name: entry
        for name, entry in inside.items()
        if not name.startswith(_UNUSED) and not name.endswith(BATCH_COUNT)
    }


def _what_else(entries: Entries) -> str:
    if any(map(_ADAPTER.search, entries)):
        return "it is a LoRA, not a VAE"
    if "latent_tensor" in entries or len(entries) == 1:
        return "it holds a single tensor, like a latent, and not a VAE"
    if any("decoder." in name and "text" not in name for name in entries):
        return f"{UNKNOWN}; {USE_FOLDER}"
    such_as = f", such as {text_files.quoted(min(entries))}" if entries else ""
    return f"it holds no VAE's decoder among its {len(entries)} tensors{such_as}"
