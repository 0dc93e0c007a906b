"""What only a GPU's allocator shows."""

import pytest
import torch

from hybrid_grpo.distributed import memory
from tests.support.ranks import in_fresh_process

SIZE = 2**28


def reserved_after_regrowing():
    from hybrid_grpo.parallel.offload import FreeableStorage

    releasable = FreeableStorage([torch.empty(SIZE, dtype=torch.uint8, device="cuda")])
    releasable.release()
    stays = torch.empty(SIZE // 16, dtype=torch.uint8, device="cuda")
    releasable.reallocate()
    return torch.cuda.memory_reserved() - stays.nbytes


def cached_with_and_without_room():
    """Other tests may share the GPU, so this raises the room that is wanted instead of filling it."""
    device, cached = torch.device("cuda", 0), []
    torch.empty(SIZE, dtype=torch.uint8, device=device)
    for room in (1, 2**50):
        memory.NCCL_ROOM = room
        memory.leave_room_for_nccl(device)
        cached.append(torch.cuda.memory_reserved())
    return cached


def peaks_around_a_sleep():
    """The first tensor stands for a KV cache that is asleep while the others live."""
    device, peaks = torch.device("cuda", 0), []
    cache = torch.empty(2 * SIZE, dtype=torch.uint8, device=device)
    memory.count_unmapped(device, cache.nbytes)
    for size in (SIZE, 3 * SIZE):
        torch.empty(size, dtype=torch.uint8, device=device)
        peaks.append(memory.peak_bytes(device))
    return peaks


@pytest.mark.gpu
def test_a_tensor_that_outlives_a_release_does_not_hold_the_released_memory():
    assert in_fresh_process(reserved_after_regrowing) < 1.1 * SIZE


@pytest.mark.gpu
def test_unused_blocks_make_way_for_nccl_only_on_a_full_gpu():
    assert in_fresh_process(cached_with_and_without_room) == [SIZE, 0]


@pytest.mark.gpu
def test_the_peak_leaves_out_what_is_asleep():
    assert in_fresh_process(peaks_around_a_sleep) == [2 * SIZE, 3 * SIZE]
