from dataclasses import replace

import pytest
import torch

from ckv_kernels import ops
from ckv_kernels.layout import Codebook, CodeSpec
from ckv_kernels.problems import random_problem
from kernel_cases import CASES, LENGTHS, check_backend, problem


@pytest.mark.parametrize("name", CASES)
def test_numba_matches_the_reference(name):
    check_backend(name, "numba")


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_plain_attention_on_expanded_vectors(name):
    case = problem(name)
    found, window = case.attend_codes("torch"), case.scoring.window
    assert not found[0].any()
    for row, length in list(enumerate(LENGTHS))[1:]:
        positions = case.spans.start[row] + torch.arange(length)
        slots = case.spans.pages[row, positions // 16] * 16 + positions % 16
        keys = ops.expand(case.key_codes, slots, case.keys, "torch").view(length, *case.query.shape[1:])
        values = ops.expand(case.value_codes, slots, case.values, "torch").view(keys.shape)
        scores = (keys * case.query[row]).sum(-1) + case.scoring.lag_bias[-length:]
        if case.scoring.softmax:
            weights = scores.softmax(0)
        else:
            weights = torch.nn.functional.silu(scores + case.scoring.event_bias[row, -length:, None]) / window
        torch.testing.assert_close(found[row], (weights[..., None] * values).sum(0))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_expansion_is_the_concatenation_folded_by_the_basis(backend):
    spec = CodeSpec(stages=1, pool_size=300, private=2)
    rows = torch.randn(302, 6, generator=torch.Generator().manual_seed(0))
    codes = torch.tensor([[43, 1, 255, 5]], dtype=torch.uint8)
    concatenated = torch.cat((torch.tensor([-1.0, 5.0]), rows[299]))
    expected = concatenated @ torch.cat((rows[300:], torch.eye(6)))
    found = ops.expand(codes, torch.tensor([0]), Codebook(spec, rows, 1), backend)
    torch.testing.assert_close(found[0], expected)


@pytest.mark.parametrize("name", ["default", "paper, silu"])
def test_a_nan_query_poisons_its_own_output_only(name):
    case = problem(name)
    case.query[3, 0, 0] = torch.nan
    poisoned = case.attend_codes("numba").isnan().any(2)
    assert poisoned.nonzero().tolist() == [[3, 0]]


def test_a_strided_arena_is_refused_not_copied():
    case = problem("default")
    with pytest.raises(ValueError, match="contiguous"):
        replace(case, key_codes=case.key_codes[::2]).attend_codes("numba")


@pytest.mark.parametrize("sharpness", [0.2, 2, 6, 40])
@pytest.mark.parametrize("spec", [CodeSpec(1, 256, 1), CodeSpec(2, 16, 0), CodeSpec(0, 256, 2)], ids=str)
def test_many_candidates_on_a_long_span_whether_or_not_their_factors_hold_up(spec, sharpness):
    shape = {"heads": 2, "head_size": 8, "window": 1200, "page_size": 64}
    user = random_problem(spec, CodeSpec(2, 256, 0), [1100], softmax=True, event_bias=True, **shape)
    queries = sharpness * torch.randn(37, 2, 8, generator=torch.Generator().manual_seed(0)) / 8**0.5
    given = queries, user.key_codes, user.value_codes, user.keys, user.values, user.spans, user.scoring
    found, expected = (ops.attend_candidates(*given, backend) for backend in ("numba", "torch"))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * max(1, sharpness))
