"""A hash of tensors' contents, cheap enough to take on every call.

Version counters miss edits through `.data`, and inference tensors have none. Only the bytes tell.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from labkit import devices

# One core hashes only a few GB/s, so this much is worth starting a thread for.
_THREAD_BYTES, _MAX_THREADS = 2**25, 8


def fingerprint(tensors: Sequence[Tensor]) -> bytes:
    """Of floating-point tensors, in memory order. Waits for the current stream."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        dense = tensor if tensor.is_contiguous() else _densely(tensor)
        by_device.setdefault(tensor.device, []).append(dense)
    return b"".join(_on_one_device(group) for group in by_device.values())


def _on_one_device(tensors: list[Tensor]) -> bytes:
    if devices.runs_triton(tensors[0].device):
        from labkit.ops.kernels import hash_chunks

        return _digest([hash_chunks.hash_chunks(tensors)])
    count = min(_MAX_THREADS, 1 + sum(tensor.nbytes for tensor in tensors) // _THREAD_BYTES)
    if count == 1 or not tensors[0].is_cpu:
        return _digest(tensors)
    largest_first = sorted(tensors, key=lambda tensor: -tensor.nbytes)  # for even shares
    with ThreadPoolExecutor(count) as threads:
        return b"".join(threads.map(_digest, (largest_first[i::count] for i in range(count))))


def _digest(tensors: list[Tensor]) -> bytes:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _densely(tensor: Tensor) -> Tensor:
    channels_last = tensor.movedim(min(1, tensor.ndim - 1), -1)
    return channels_last if channels_last.is_contiguous() else tensor.contiguous()
