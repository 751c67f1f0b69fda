"""One Triton launch that hashes many tensors, through a table of their addresses."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK_BYTES = 2**15


def hash_chunks(tensors: Sequence[Tensor]) -> Tensor:
    """32 bits for each chunk of each contiguous tensor."""
    spans = tuple((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    table = _chunk_table(spans, tensors[0].device)
    hashes = table.new_empty(len(table), dtype=torch.int32)
    _hash_kernel[(len(table),)](table, hashes, CHUNK_BYTES=_CHUNK_BYTES, num_warps=8)
    return hashes


@functools.lru_cache(maxsize=8)
def _chunk_table(spans: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    chunks = [
        (address + start, min(_CHUNK_BYTES, size_bytes - start))
        for address, size_bytes in spans
        for start in range(0, size_bytes, _CHUNK_BYTES)
    ]
    return torch.tensor(chunks, dtype=torch.int64, device=device)


@triton.jit
def _hash_kernel(table_ptr: tl.tensor, hashes_ptr: tl.tensor, CHUNK_BYTES: tl.constexpr) -> None:
    chunk = tl.program_id(0)
    address, size_bytes = tl.load(table_ptr + 2 * chunk), tl.load(table_ptr + 2 * chunk + 1)
    if size_bytes == CHUNK_BYTES and address % 16 == 0:  # nearly all: 16 bytes a load
        aligned_ptr = tl.multiple_of(address.to(tl.pointer_type(tl.uint16)), 16)
        every = tl.arange(0, CHUNK_BYTES // 2)
        digest = _hash(tl.load(aligned_ptr + every), every)
    else:  # in pieces, or this rare path's addresses would take the registers of all programs
        digest = tl.zeros((), tl.uint32)
        for start in range(0, CHUNK_BYTES // 2, 2048):
            i = start + tl.arange(0, 2048)
            halves = tl.load(address.to(tl.pointer_type(tl.uint16)) + i, i < size_bytes // 2, 0)
            digest += _hash(halves, i)
    tl.store(hashes_ptr + chunk, digest.to(tl.int32, bitcast=True))


@triton.jit
def _hash(halves: tl.tensor, i: tl.tensor) -> tl.tensor:
    # Every stage is invertible, so one changed value always changes the sum. The position goes in
    # so that swapped values do too.
    word = (halves.to(tl.uint32) | (i.to(tl.uint32) << 16)) * 0x2C1B3C6D
    word = (word ^ (word >> 15)) * 0x297A2D39
    return tl.sum(word ^ (word >> 15), 0)
