"""A decode's pieces into ComfyUI's IMAGE, which is usually on the host."""

import collections
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from comfy.cli_args import args
from torch import Tensor

_STRIP_ELEMENTS = 2**22  # become fp32 on the device at a time, where no plan has counted them
# Writing a clip to fresh pages takes one core nearly as long as decoding it takes the GPU.
_COPIERS = 4
_LEAST_PART_BYTES = 2**21  # less is copied in the time that a thread takes to start


def gather(pieces: Iterable[Tensor], image: Tensor, axis: int, vae: Any) -> None:
    """The device holds one piece at a time, and the host a few strips beside `image`."""
    may_pin = image.is_cpu and not args.disable_pinned_memory
    copies = collections.deque[list[Future[None]]]()

    def copy(source: Tensor, target: Tensor) -> None:
        wide = source.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        ready = vae.process_output(wide).to(target.dtype)
        if not (may_pin and ready.is_cuda):
            target.copy_(ready)
            return
        if len(copies) == _COPIERS:
            _finish(copies.popleft())
        pinned, arrived = ready.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
        arrived.record(torch.cuda.current_stream(ready.device))
        # All copiers share each strip, since nothing hides the time that the last one takes.
        count = min(_COPIERS, -(-target.nbytes // _LEAST_PART_BYTES))
        parts = (np.array_split(_as_bytes(tensor), count) for tensor in (pinned, target))
        copies.append([copiers.submit(_land, arrived, *pair) for pair in zip(*parts, strict=True)])

    with ThreadPoolExecutor(_COPIERS) as copiers:
        start = 0
        for piece in pieces:
            piece = (piece if piece.ndim == 5 else piece[:, :, None]).movedim(1, -1)
            for pair in _strips(piece, image.narrow(axis, start, piece.shape[axis])):
                copy(*pair)
            start += piece.shape[axis]
            del piece, pair
    for each in copies:
        _finish(each)


def _finish(copies: list[Future[None]]) -> None:
    for each in copies:
        each.result()


def _strips(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs that are contiguous in `target`, or the host would rearrange them."""
    if source.numel() <= _STRIP_ELEMENTS and target.is_contiguous():
        yield source, target
    elif len(source) == 1:
        yield from _strips(source[0], target[0])
    else:
        count = _STRIP_ELEMENTS // source[0].numel() if target.is_contiguous() else 1
        for pair in zip(source.split(count or 1), target.split(count or 1), strict=True):
            yield from _strips(*pair)


def _as_bytes(tensor: Tensor) -> np.ndarray:
    """PyTorch's own copy would start a whole team of threads for each copier."""
    return tensor.view(-1).view(torch.uint8).numpy()


def _land(arrived: torch.cuda.Event, source: np.ndarray, target: np.ndarray) -> None:
    arrived.synchronize()
    np.copyto(target, source)
