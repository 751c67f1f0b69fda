"""A hash of tensors' contents, cheap enough to take on every call.

Version counters miss edits through `.data`, and inference tensors have none. Only the bytes tell.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from labkit import devices

# One core hashes only a few GB/s, so this much is worth starting a thread for.
_THREAD_BYTES, _MAX_THREADS = 2**25, 8
# The largest request that PyTorch serves from its small pool. A larger one would reserve 20 MiB,
# which no memory budget counts on.
_BLOCK_BYTES = 2**20
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplying by it loses no bit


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
    if tensors[0].is_cuda:
        return _digest([_folded(tensors)])
    count = min(_MAX_THREADS, 1 + sum(tensor.nbytes for tensor in tensors) // _THREAD_BYTES)
    if count == 1 or not tensors[0].is_cpu:
        return _digest(tensors)
    largest_first = sorted(tensors, key=lambda tensor: -tensor.nbytes)  # for even shares
    with ThreadPoolExecutor(count) as threads:
        return b"".join(threads.map(_digest, (largest_first[i::count] for i in range(count))))


def _folded(tensors: list[Tensor]) -> Tensor:
    """One block that depends on all the tensors' bytes, by PyTorch's own ops on their device.

    Every step is invertible, so one changed value always changes the result. Each word of the
    result has inputs of its own, and takes them in order, so swapped values change it too.
    """
    state = tensors[0].new_zeros(_BLOCK_BYTES // 8, dtype=torch.int64)
    low, high = state.view(torch.int32).view(-1, 2).unbind(1)
    for block in _blocks(tensors):
        torch.add(block.view(torch.int64), state, alpha=_MULTIPLIER, out=state)
        low ^= high  # a product carries only upwards, so two flipped signs would cancel
    return state


def _blocks(tensors: list[Tensor]) -> Iterator[Tensor]:
    """The tensors' bytes, in aligned blocks. Each block is good until the next is asked for."""
    spare = tensors[0].new_empty(_BLOCK_BYTES, dtype=torch.uint8)
    ends: list[list[Tensor]] = [[]]  # what is left of each tensor, in groups that fit a block
    room_bytes = _BLOCK_BYTES
    for tensor in tensors:
        flat = tensor.view(-1).view(torch.uint8)
        for piece in flat.split(_BLOCK_BYTES) if flat.nbytes > _BLOCK_BYTES else [flat]:
            if piece.nbytes == _BLOCK_BYTES:
                is_aligned = piece.storage_offset() % 8 == piece.data_ptr() % 8 == 0
                yield piece if is_aligned else spare.copy_(piece)
                continue
            if piece.nbytes > room_bytes:
                ends.append([])
                room_bytes = _BLOCK_BYTES
            ends[-1].append(piece)
            room_bytes -= piece.nbytes
    for group in filter(None, ends):
        torch.cat(group, out=spare.zero_()[: sum(piece.nbytes for piece in group)])
        yield spare


def _digest(tensors: list[Tensor]) -> bytes:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _densely(tensor: Tensor) -> Tensor:
    channels_last = tensor.movedim(min(1, tensor.ndim - 1), -1)
    return channels_last if channels_last.is_contiguous() else tensor.contiguous()
