"""A decode's pieces into ComfyUI's IMAGE, which is usually on the host."""

import collections
import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from comfy.cli_args import args
from torch import Tensor

from labkit.vae.run import side_stream
from labkit.vae.run.side_stream import Mark

_STRIP_ELEMENTS = 2**22  # become fp32 on the device at a time, where no plan has counted them
# Writing a clip to fresh pages takes one core nearly as long as decoding it takes the GPU.
_COPIERS = 4
_LEAST_PART_BYTES = 2**21  # less is copied in the time that a thread takes to start


def new_image(shape: tuple[int, ...], dtype: torch.dtype, vae: Any) -> Tensor:
    """NumPy asks Linux for huge pages. A clip's small ones take 40 ms only to be given back."""
    if not _is_fetched(vae):
        return torch.empty(shape, dtype=dtype, device=vae.output_device)
    block = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(block).view(dtype).view(shape)


def gather(pieces: Iterable[Tensor], image: Tensor, axis: int, vae: Any) -> None:
    """Each piece must be ready. The host holds a few strips beside `image`."""
    is_staged = _is_fetched(vae) and not args.disable_pinned_memory
    with _Copier(image) if is_staged else contextlib.nullcontext(Tensor.copy_) as copy:
        start = 0
        for piece in pieces:
            piece = (piece if piece.ndim == 5 else piece[:, :, None]).movedim(1, -1)
            with side_stream.aside(piece.device):  # the next piece may be running
                for source, target in _strips(piece, image.narrow(axis, start, piece.shape[axis])):
                    wide = source.to(
                        torch.float32, memory_format=torch.contiguous_format, copy=True
                    )
                    copy(target, vae.process_output(wide).to(target.dtype))
                    del source, wide
            start += piece.shape[axis]
            del piece


def _is_fetched(vae: Any) -> bool:
    """Whether the image goes from a GPU to the host."""
    is_on_host = torch.device(vae.output_device).type == "cpu"
    return is_on_host and side_stream.queues(torch.device(vae.device))


class _Copier:
    """From a GPU into `image`: through pinned memory, and from there on other threads."""

    def __init__(self, image: Tensor) -> None:
        self._threads = _threads()
        # Nothing hides the last strip's copy, so its pages are mapped while the GPU is busy.
        last = _as_bytes(image)[-_STRIP_ELEMENTS * image.itemsize :]
        self._mapping = [self._threads.submit(_touch, part) for part in _shares(last)]
        self._copies = collections.deque[list[Future[None]]]()

    def __enter__(self) -> Callable[[Tensor, Tensor], None]:
        return self._copy

    def __exit__(self, *error: object) -> None:
        for each in (self._mapping, *self._copies):
            _finish(each)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if len(self._copies) == _COPIERS:
            _finish(self._copies.popleft())
        pinned, arrived = source.to("cpu", non_blocking=True), Mark(source.device)
        _finish(self._mapping)  # which writes too
        pairs = zip(_shares(_as_bytes(pinned)), _shares(_as_bytes(target)), strict=True)
        self._copies.append([self._threads.submit(_land, arrived, *pair) for pair in pairs])


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPIERS, "labkit-copier")


def _shares(x: np.ndarray) -> list[np.ndarray]:
    """All copiers share each strip, since nothing hides the time that the last one takes."""
    return np.array_split(x, min(_COPIERS, -(-x.nbytes // _LEAST_PART_BYTES)))


def _touch(x: np.ndarray) -> None:
    x[:: mmap.PAGESIZE] = 0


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


def _land(arrived: Mark, source: np.ndarray, target: np.ndarray) -> None:
    arrived.wait()
    np.copyto(target, source)
