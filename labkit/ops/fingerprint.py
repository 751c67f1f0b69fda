"""A hash of tensors' contents, cheap enough to take on every call.

Version counters miss edits through `.data`, and inference tensors have none. Only the bytes tell.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import torch
import xxhash
from torch import Tensor

from labkit import devices

# One core hashes only a few GB/s, so this much is worth starting a thread for.
_THREAD_BYTES, _MAX_THREADS = 2**25, 8
# Each buffer takes the GIL from the thread that launches kernels, so smaller ones are joined.
_LEAST_BUFFER_BYTES = 2**16
# The largest request that PyTorch serves from its small pool. A larger one would reserve 20 MiB,
# which no memory budget counts on.
_BLOCK_BYTES = 2**20
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplying by it loses no bit


def fingerprint(tensors: Sequence[Tensor]) -> bytes:
    """Of floating-point tensors, in memory order. Waits for the current stream."""
    with ThreadPoolExecutor(_MAX_THREADS) as threads:
        return start_fingerprint(tensors, threads)()


def start_fingerprint(tensors: Sequence[Tensor], threads: Executor) -> Callable[[], bytes]:
    """`threads` begin on the host's tensors. The function hashes the rest, and gives the result."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        dense = tensor if tensor.is_contiguous() else _densely(tensor)
        by_device.setdefault(tensor.device, []).append(dense)
    host = torch.device("cpu")  # which runs the kernel too, under Triton's interpreter
    shares = _shares([] if devices.runs_triton(host) else by_device.pop(host, []))
    begun = [threads.submit(_hashed, share) for share in shares] if len(shares) > 1 else []

    def finish() -> bytes:
        digests = [_on_one_device(group) for group in by_device.values()]
        digests += [each.result() for each in begun] or map(_hashed, shares)
        return b"".join(digests)

    return finish


def _shares(tensors: list[Tensor]) -> list[list[np.ndarray]]:
    """The host's bytes, in an even share for each thread."""
    buffers = sorted(map(_bytes_of, tensors), key=len, reverse=True)
    count = min(_MAX_THREADS, 1 + sum(map(len, buffers)) // _THREAD_BYTES)
    large = [buffer for buffer in buffers if len(buffer) >= _LEAST_BUFFER_BYTES]
    if small := buffers[len(large) :]:
        large.append(np.concatenate(small))
    return [large[i::count] for i in range(count)]


def _on_one_device(tensors: list[Tensor]) -> bytes:
    if devices.runs_triton(tensors[0].device):
        from labkit.ops.kernels import hash_chunks

        return _digest([hash_chunks.hash_chunks(tensors)])
    return _digest([_folded(tensors)])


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
    return _hashed(map(_bytes_of, tensors))


def _hashed(buffers: Iterable[np.ndarray]) -> bytes:
    digest = xxhash.xxh3_128()
    for buffer in buffers:
        digest.update(buffer.data)
    return digest.digest()


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().view(-1).view(torch.uint8).numpy()


def _densely(tensor: Tensor) -> Tensor:
    channels_last = tensor.movedim(min(1, tensor.ndim - 1), -1)
    return channels_last if channels_last.is_contiguous() else tensor.contiguous()
