"""Checks on another thread that a VAE's weights are still those that an engine was packed from.

Under dynamic VRAM they lie on the host, where hashing them takes as long as decoding an image.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from labkit.ops.fingerprint import fingerprint
from labkit.vae.families.lookup import Lowered
from labkit.vae.run.engine import Engine, plain_mode
from labkit.vae.run.side_stream import Mark


class Changed(Exception):
    """The engine's results are of other weights, and must be dropped."""


@contextlib.contextmanager
def checking(lowered: Lowered, engine: Engine) -> Iterator[Callable[[], None]]:
    """Gives a function that waits for the verdict, and raises `Changed`."""
    edited = Mark(lowered.device)  # the current stream may still be editing them

    def hashed() -> bytes:
        with plain_mode(lowered.device), edited.beside():
            return fingerprint(lowered.tensors)

    with ThreadPoolExecutor(1) as thread:
        digest = thread.submit(contextvars.copy_context().run, hashed)

        def confirm() -> None:
            if digest.result() != engine.identity.fingerprint:
                raise Changed

        yield confirm
