"""A hash of tensors' contents, cheap enough to take on every call.

Version counters miss edits through `.data`, and inference tensors have none. Only the bytes tell.
"""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from labkit import _device


def fingerprint(tensors: Sequence[Tensor]) -> bytes:
    """Of floating-point tensors on one device, in memory order. Waits for the current stream."""
    dense = [tensor if tensor.is_contiguous() else _densely(tensor) for tensor in tensors]
    if _device.runs_triton(dense[0].device):
        from labkit.ops import _fingerprint_triton

        dense = [_fingerprint_triton.hash_chunks(dense)]
    digest = xxhash.xxh3_128()
    for tensor in dense:
        digest.update(tensor.detach().cpu().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _densely(tensor: Tensor) -> Tensor:
    channels_last = tensor.movedim(min(1, tensor.ndim - 1), -1)
    return channels_last if channels_last.is_contiguous() else tensor.contiguous()
