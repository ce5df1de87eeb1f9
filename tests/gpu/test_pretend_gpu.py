"""The pretend GPU's rules. A real one checks that they are CUDA's."""

import pytest
import torch

REFUSED = {
    "mixed devices": lambda there: there + torch.ones(3),
    "mixed lists": lambda there: torch.cat([there, torch.ones(3)]),
    "NumPy": lambda there: there.numpy(),
    "the host's generator": lambda there: torch.rand(3, device=there.device, generator=torch.Generator()),
    "indices on the device": lambda there: torch.ones(3)[there.long()],
    "values on the host": lambda there: there.index_copy_(0, there.long(), torch.ones(3)),
    "pinning": lambda there: there.pin_memory(),
}
WAITING = {
    "a number": lambda there: int(there[0]),
    "a mask": lambda there: there[there > 0],
    "a list of indices": lambda there: there[[0, 1]],
    "a constant": lambda there: there.new_tensor([1.0]),
    "distinct values": lambda there: there.unique(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(cuda, name):
    with pytest.raises((RuntimeError, TypeError)):
        REFUSED[name](torch.ones(3, device=cuda))


@pytest.mark.parametrize("name", WAITING)
def test_nothing_that_waits_can_be_captured(pretend, name):
    there = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        WAITING[name](there)


def test_a_replay_reads_the_same_memory_and_keeps_python_values(cuda):
    there, factor, graph = torch.ones(3, device=cuda), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (there * factor).add_(1)[1:]
    there.fill_(factor := 5)
    graph.replay()
    assert result.tolist() == [11, 11]


def test_an_asynchronous_copy_is_not_done_until_it_is_waited_for(pretend):
    there, pinned = torch.ones(3, device="cuda"), torch.zeros(3).pin_memory()
    assert pinned.copy_(there, non_blocking=True).isnan().all()
    torch.cuda.synchronize()
    assert pinned.tolist() == [1, 1, 1]
    there.copy_(pinned, non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="overwritten"):
        torch.cuda.synchronize()
