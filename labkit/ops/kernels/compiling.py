"""Compile kernels ahead of their launches, and all at once, since each takes seconds."""

import contextlib
import contextvars
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from labkit import devices

_REQUESTED = contextvars.ContextVar[list[Any] | None]("requested", default=None)


def kernel(jitted: Any) -> Any:
    """For a `triton.jit` function that is launched, so that `instead_of_launching` applies."""

    def run(*arguments: Any, warmup: bool, **options: Any) -> Any:
        requested = _REQUESTED.get()
        only_compiles = warmup or requested is not None
        by_address = not only_compiles and _has_unmapped_tensors()
        options["enable_fp_fusion"] = True  # Triton 3.9 warns without it, and 3.10 turns it off
        compiled = type(jitted).run(
            jitted, *arguments, warmup=only_compiles or by_address, **options
        )
        if requested is not None:
            requested.append(compiled)
        if by_address:
            values = *arguments, *(options[name] for name in jitted.arg_names[len(arguments) :])
            launch = compiled[(*options["grid"], 1, 1)[:3]]
            launch(*(each.data_ptr() if torch.is_tensor(each) else each for each in values))
        return compiled

    jitted.run = run
    return jitted


def _has_unmapped_tensors() -> bool:
    """cudaMallocAsync maps a capture's tensors only for its replays, so Triton refuses them."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing and not devices.has_native_allocator(torch.device("cuda"))


@contextlib.contextmanager
def instead_of_launching(device: torch.device) -> Iterator[None]:
    """This thread's kernels do not run, and are ready when it ends.

    An error is left for the real launch to raise.
    """
    if _REQUESTED.get() is not None:
        yield
        return
    token = _REQUESTED.set(requested := list[Any]())
    try:
        with ThreadPoolExecutor() as threads:
            with triton.AsyncCompileMode(threads, ignore_errors=True):
                yield
            for compiled in {id(each): each for each in requested}.values():
                threads.submit(_load, compiled, device)
    finally:
        _REQUESTED.reset(token)


def _load(compiled: Any, device: torch.device) -> object:
    """Triton builds a kernel's launcher with a C compiler, when that is first asked for."""
    with devices.current(device):
        return (compiled.result() if isinstance(compiled, triton.FutureKernel) else compiled).run
