"""Checks, while an engine runs, that the VAE's weights are still those that it was packed from.

Under dynamic VRAM they lie on the host, where hashing them takes nearly as long as a decode.
"""

import functools
from collections.abc import Callable

from labkit.hosts.comfyui.threads import helpers
from labkit.ops.fingerprint import start_fingerprint
from labkit.vae.families.lookup import Lowered
from labkit.vae.run.engine import Engine, plain_mode
from labkit.vae.run.side_stream import Mark


class Changed(Exception):
    """The engine's results are of other weights, and must be dropped."""


def start(lowered: Lowered, engine: Engine) -> Callable[[], None]:
    """Gives a function that finishes the check, and may raise `Changed`."""
    edited = Mark(lowered.device)  # the current stream may still be editing them
    finish = start_fingerprint(lowered.tensors, helpers())

    @functools.cache
    def confirm() -> None:
        with plain_mode(lowered.device), edited.beside():
            if finish() != engine.identity.fingerprint:
                raise Changed

    return confirm
