"""The steps from a file to its VAE, which are the same for every family."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

from labkit import text_files
from labkit.errors import InputError, one_line
from labkit.vae.files import tensor_file
from labkit.vae.files.checkpoint import dc_ae, hunyuan, kl, locate, ltx, taesd, wan, weights
from labkit.vae.files.checkpoint.shapes import UNKNOWN, USE_FOLDER, Reading, Settings, Source, has

# Each has `knows(entries)` and `read(source)`. The first that knows a file's names reads it.
_FAMILIES: tuple[Any, ...] = (taesd, dc_ae, ltx, hunyuan, wan, kl)
_SAME_DECODER = {"AutoencoderKLQwenImage": "AutoencoderKLWan"}
# A pickle can claim any shape in a few bytes. HunyuanVideo 1.5 has 0.6 of this.
_MAX_WEIGHTS = 2**31


def read_vae(path: Path, config: Settings) -> Any:
    """In fp32. Its `encoder` is None unless the file has all of that. Its `decoder` is None for a
    file of TAESD's encoder alone.

    `config` is all or part of a diffusers config, and overrides what the file suggests.
    """
    with tensor_file.opened(path) as entries:
        reading = _reading(Source(locate.of_the_vae(entries), tensor_file.metadata(path), config))
        # A config that diffusers wrote means the class's default wherever it says nothing.
        given = {**(reading.untold if "_class_name" in config else reading.scaling), **config}
        try:
            vae = weights.without_weights(reading.kind, {**reading.settings, **given})
        except weights.BAD_SETTINGS as error:
            if config:
                raise InputError(f"its config does not suit it ({one_line(error)})") from None
            raise InputError(f"{UNKNOWN}; {USE_FOLDER}") from None
        vae = _with_the_files_halves(vae, reading, given)
        if not reading.untold.keys() <= given.keys():
            raise InputError(
                f"it fits no published VAE, and no shape tells its {', '.join(reading.untold)}; "
                "give --config (config= in Python) its diffusers config.json, or a JSON file of "
                f"its settings, such as {json.dumps(reading.untold)}"
            )
        vae.register_to_config(**reading.extras)
        return weights.filled(vae, reading.entries)


def _reading(source: Source) -> Reading:
    import diffusers

    family = next((family for family in _FAMILIES if family.knows(source.entries)), None)
    if family is None:
        raise InputError(f"{UNKNOWN}; {USE_FOLDER}")
    reading: Reading = family.read(source)
    if sum(math.prod(entry.shape) for entry in reading.entries.values()) > _MAX_WEIGHTS:
        raise InputError(f"its VAE has more than the limit of {_MAX_WEIGHTS:,} weights")
    if not hasattr(diffusers, reading.kind):
        raise InputError(f"it needs a newer diffusers, which has {reading.kind}")
    named = str(source.config.get("_class_name", reading.kind))
    if _SAME_DECODER.get(named, named) != reading.kind:
        raise InputError(
            f"its config is for {text_files.quoted(named)}, but it holds {reading.kind}"
        )
    return reading


def _with_the_files_halves(vae: Any, reading: Reading, given: Settings) -> Any:
    """The decoder must fit the file. The encoder must only if the file has nothing else."""
    if not has(reading.entries, "decoder."):
        vae.decoder = None
    if problem := weights.mismatch(vae, reading.entries, of_encoder=False):
        raise InputError(problem)
    if not (problem := weights.mismatch(vae, reading.entries, of_encoder=True)):
        return vae
    if vae.decoder is None:
        raise InputError(problem)
    with contextlib.suppress(InputError, *weights.BAD_SETTINGS):
        settings = {**reading.settings, **reading.encoder_settings(), **given}
        other = weights.without_weights(reading.kind, settings)
        problems = (
            weights.mismatch(other, reading.entries, of_encoder=side) for side in (False, True)
        )
        if not any(problems):
            return other
    return weights.drop_encoder(vae)
