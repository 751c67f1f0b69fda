"""What a latent was made from. It is in the file's metadata, so resuming needs no other record."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from labkit import text_files
from labkit.errors import InputError
from labkit.vae.files import tensor_file

_KEY = "labkit_encode"
_HEAD_BYTES = 2**12
_BLOCK_BYTES = 2**20
_VERSION = 1  # raised when the same source would give another latent, as by another crop


class Origin(NamedTuple):
    name: str  # of the source
    place: str  # a hash of the path from the latent to the source, which may name people
    content: str  # a hash of the source. Its time of change is lost in copies, and kept in renames
    encoder: str  # a hash of the VAE and of the options that change the result

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self._asdict())}

    def has_source_of(self, other: "Origin") -> bool:
        """It may since have been edited or moved, but not both."""
        return self.place == other.place or self.content == other.content

    def has_result_of(self, other: "Origin") -> bool:
        return self.content == other.content and self.encoder == other.encoder


def of_source(source: Path, target: Path, encoder: str) -> Origin:
    content = xxhash.xxh3_128()
    with text_files.opened(source) as file:
        while block := file.read(_BLOCK_BYTES):
            content.update(block)
    place = xxhash.xxh3_64(os.fsencode(os.path.relpath(source, target.parent)))
    return Origin(source.name, place.hexdigest(), content.hexdigest(), encoder)


def read_origin(path: Path) -> Origin | None:
    """None unless `labkit encode` wrote that file, and it is whole."""
    try:
        return Origin(**json.loads(tensor_file.metadata(path)[_KEY]))
    except (KeyError, TypeError, ValueError):
        return None


def is_damaged_latent(path: Path) -> bool:
    """For a file without an origin: whether it had one, as a copy that was cut off has."""
    try:
        with text_files.opened(path) as file:
            head = file.read(_HEAD_BYTES)
    except InputError:
        return False
    return not head or (head[8:9] == b"{" and f'"{_KEY}"'.encode() in head)


def encoder_hash(vae: Any, precision: str) -> str:
    """Of a VAE on the CPU. A memory budget and a device leave the latent as it is."""
    config = {name: value for name, value in vae.config.items() if not name.startswith("_")}
    digest = xxhash.xxh3_128(json.dumps([_VERSION, precision, config], sort_keys=True).encode())
    for name, weight in vae.state_dict().items():
        if not name.startswith(("decoder.", "post_quant_conv.")):
            digest.update(weight.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
