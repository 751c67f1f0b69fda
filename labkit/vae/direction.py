"""A VAE's two halves, by the names that hosts and messages have for them."""

from typing import NamedTuple


class Direction(NamedTuple):
    method: str
    network: str
    input: str
    result: str
    past_tense: str
    bar_title: str


DECODE = Direction("decode", "decoder", "latent", "image", "decoded", "Decoding")
ENCODE = Direction("encode", "encoder", "image", "latent", "encoded", "Encoding")
