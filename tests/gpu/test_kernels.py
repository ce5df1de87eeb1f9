"""The compiled kernels themselves, which only a real GPU can run."""

from dataclasses import replace

import pytest
import torch

from ckv_kernels.layout import Spans
from kernel_cases import CASES, check_backend, problem

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_the_reference(name):
    check_backend(name, "triton", "cuda")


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
