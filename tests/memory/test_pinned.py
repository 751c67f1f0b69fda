import pytest
import torch

from labkit.memory.pinned import PinnedBlock

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def test_closing_waits_for_a_copy_and_unpins():
    block = PinnedBlock(5000, GPU)
    assert len(block.memory) == 5000 and block.memory[100:].is_pinned()
    sevens = torch.full((5000,), 7, dtype=torch.uint8, device=GPU)
    torch.cuda._sleep(100_000_000)
    block.memory.copy_(sevens, non_blocking=True)
    block.close()
    assert (block.memory == 7).all() and not block.memory.is_pinned()


def test_a_block_that_is_collected_during_a_capture_goes_with_the_next():
    block, graph, x = PinnedBlock(5000, GPU), torch.cuda.CUDAGraph(), torch.zeros(1, device=GPU)
    memory = block.memory
    with torch.cuda.graph(graph):
        del block
        x += 1
    graph.replay()
    assert x.item() == 1 and memory.is_pinned()
    PinnedBlock(1, GPU).close()
    assert not memory.is_pinned()
