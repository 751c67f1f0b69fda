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
    device = tensors[0].device
    addresses = _address_table(tuple(tensor.data_ptr() for tensor in tensors), device)
    chunks = _chunk_table(tuple(tensor.nbytes for tensor in tensors), device)
    hashes = chunks.new_empty(len(chunks), dtype=torch.int32)
    _hash_kernel[(len(chunks),)](
        addresses, chunks, hashes, CHUNK_BYTES=_CHUNK_BYTES, num_warps=8, enable_fp_fusion=True
    )
    return hashes


@functools.lru_cache(maxsize=8)
def _address_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    """Apart from the far longer table of chunks, since each cast of a model moves its tensors."""
    return torch.tensor(addresses, dtype=torch.int64, device=device)


@functools.lru_cache(maxsize=8)
def _chunk_table(sizes_bytes: tuple[int, ...], device: torch.device) -> Tensor:
    """Each chunk's tensor, its start in that, and its size."""
    chunks = [
        (index, start, min(_CHUNK_BYTES, size_bytes - start))
        for index, size_bytes in enumerate(sizes_bytes)
        for start in range(0, size_bytes, _CHUNK_BYTES)
    ]
    return torch.tensor(chunks, dtype=torch.int64, device=device)


@triton.jit
def _hash_kernel(
    addresses_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    CHUNK_BYTES: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    row_ptr = chunks_ptr + 3 * chunk
    address = tl.load(addresses_ptr + tl.load(row_ptr)) + tl.load(row_ptr + 1)
    size_bytes = tl.load(row_ptr + 2)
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
