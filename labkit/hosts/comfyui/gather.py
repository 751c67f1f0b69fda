"""A decode's pieces into ComfyUI's IMAGE, which is usually on the host."""

import collections
import contextlib
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from comfy.cli_args import args
from torch import Tensor

from labkit.hosts.comfyui.threads import helpers
from labkit.vae.run import side_stream
from labkit.vae.run.side_stream import Mark

# So many become fp32 on the device at a time, where no plan has counted them. Each strip takes
# most of a millisecond from the launches, so without a budget they are twice as large.
_STRIP_ELEMENTS = 2**22
# Writing a clip to fresh pages takes one core nearly as long as decoding it takes the GPU.
_COPIERS = 4
_LEAST_PART_BYTES = 2**21  # less is copied in the time that a thread takes to wake


def new_image(shape: tuple[int, ...], dtype: torch.dtype, vae: Any) -> Tensor:
    """NumPy asks Linux for huge pages. A clip's small ones take 40 ms only to be given back."""
    if not _is_fetched(vae):
        return torch.empty(shape, dtype=dtype, device=vae.output_device)
    block = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(block).view(dtype).view(shape)


def gather(
    pieces: Iterable[Tensor], image: Tensor, axis: int, vae: Any, *, has_budget: bool
) -> None:
    """Each piece must be ready. The host holds a few strips beside `image`."""
    is_staged = _is_fetched(vae) and not args.disable_pinned_memory
    start, elements = 0, _STRIP_ELEMENTS * (1 if has_budget else 2)
    with _Copier(image, elements) if is_staged else contextlib.nullcontext(Tensor.copy_) as copy:
        for piece in pieces:
            piece = (piece if piece.ndim == 5 else piece[:, :, None]).movedim(1, -1)
            into = image.narrow(axis, start, piece.shape[axis])
            with side_stream.aside(piece.device):  # the next piece may be running
                for source, target in _strips(piece, into, elements):
                    copy(target, vae.process_output(_widened(source)).to(target.dtype))
            start += piece.shape[axis]
            del piece, source


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _is_fetched(vae: Any) -> bool:
    """Whether the image goes from a GPU to the host."""
    is_on_host = torch.device(vae.output_device).type == "cpu"
    return is_on_host and side_stream.queues(torch.device(vae.device))


class _Copier:
    """From a GPU into `image`: through pinned memory, and from there on other threads."""

    def __init__(self, image: Tensor, strip_elements: int) -> None:
        # Nothing hides the time of the last strips' copies. So their pages are mapped while the
        # GPU is busy, and all copiers share each of them.
        self._end = _as_bytes(image)[-strip_elements * image.itemsize :]
        self._mapping = [helpers().submit(_touch, self._end)]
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
        pair, count = (_as_bytes(pinned), _as_bytes(target)), 1
        if np.may_share_memory(pair[1], self._end):
            _finish(self._mapping)  # which writes there too
            count = min(_COPIERS, -(-target.nbytes // _LEAST_PART_BYTES))
        parts = zip(*(np.array_split(each, count) for each in pair), strict=True)
        self._copies.append([helpers().submit(_land, arrived, *part) for part in parts])


def _touch(x: np.ndarray) -> None:
    x[:: mmap.PAGESIZE] = 0


def _finish(copies: list[Future[None]]) -> None:
    for each in copies:
        each.result()


def _strips(source: Tensor, target: Tensor, elements: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs that are contiguous in `target`, or the host would rearrange them."""
    if source.numel() <= elements and target.is_contiguous():
        yield source, target
    elif len(source) == 1:
        yield from _strips(source[0], target[0], elements)
    else:
        count = elements // source[0].numel() if target.is_contiguous() else 1
        for pair in zip(source.split(count or 1), target.split(count or 1), strict=True):
            yield from _strips(*pair, elements)


def _as_bytes(tensor: Tensor) -> np.ndarray:
    """PyTorch's own copy would start a whole team of threads for each copier."""
    return tensor.view(-1).view(torch.uint8).numpy()


def _land(arrived: Mark, source: np.ndarray, target: np.ndarray) -> None:
    arrived.wait()
    np.copyto(target, source)
