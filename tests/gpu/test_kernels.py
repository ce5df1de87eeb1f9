"""These need only torch, Triton, Numba and safetensors."""

from dataclasses import replace

import pytest
import torch

import device_cases
from ckv_kernels.layout import Spans
from ckv_server.engine.retrieval import Filter, ItemSearch
from engine_harness import Harness, bundle_of
from kernel_cases import CASES, check_backend, problem

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_the_reference(name):
    check_backend(name, "triton", "cuda")


@pytest.mark.parametrize(("kind", "code"), device_cases.MODELS)
def test_graph_steps_match_recomputation(kind, code):
    device_cases.check_step(kind, code, "cuda", rounds=40)


def test_the_papers_pipeline_passes_the_start_up_check():
    bundle = bundle_of("sasrec", "paper")
    engine = Harness(bundle, device=torch.device("cuda"), attention="expand", search="faiss").engine
    engine.warm_up()
    assert engine.kv_cache.allocator.used == 0


def test_slots_past_two_to_the_31_are_addressed_rightly():
    case = problem("default", "cuda")
    skipped = 2**31 + 1024

    def moved(codes):
        arena = codes.new_empty(skipped + len(codes), codes.shape[1])
        arena[skipped:] = codes
        return arena

    spans = Spans(case.spans.pages + skipped // 16, case.spans.start, case.spans.length, 16)
    far = replace(case, key_codes=moved(case.key_codes), value_codes=moved(case.value_codes), spans=spans)
    assert torch.equal(far.attend_codes("triton"), case.attend_codes("triton"))
    torch.testing.assert_close(far.attend_expanded("triton"), case.attend_expanded("triton"))


def test_item_search_matches_the_cpus():
    generator = torch.Generator().manual_seed(0)
    vectors, queries = torch.randn(5000, 32, generator=generator), torch.randn(3, 32, generator=generator)
    filters = [Filter(20, torch.arange(0, seen, 2).int().numpy()) for seen in (0, 400, 5000)]
    on_cpu, on_gpu = (
        ItemSearch(vectors.to(device), torch.ones(5000)).search(queries.to(device), filters)
        for device in ("cpu", "cuda")
    )
    assert [r.items.tolist() for r in on_gpu] == [r.items.tolist() for r in on_cpu]
