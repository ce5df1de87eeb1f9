"""Weighing what is known of a new item, on validation cases in which each known item plays a new one."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.content import BLEND, CONSTANT, LEVEL, PRODUCT, Candidates, ContentModel
from ckv_offline.data.histories import Cases
from ckv_offline.metrics.ranks import gains
from ckv_offline.tasks.next_item.new_items import pasts_of
from ckv_offline.tasks.next_item.ranking import has_known_events, user_vectors

_CASES, _RIVALS, _SCORES_AT_ONCE = 6000, 48, 1 << 20
_NEW_ODDS = 1 / 9  # The fit supposes that a tenth of the catalogue is new.
_MOST_LOST = 0.006  # Of the known items' NDCG, to those new ones.
_PRODUCT_SHARES = (1.0, 0.7, 0.5)  # The likelihood trusts the estimated weights more than NDCG may.
_MARGINS, _FEWEST_HITS = np.arange(-2, 4.01, 0.125), 100  # With fewer, new items get no help.
_PRIOR_CASES = 0.01


class _Rows(NamedTuple):
    """A sample of the items that each case could have as new ones, with all its targets."""

    case: Tensor
    inputs: Tensor
    weight: Tensor  # How many items it stands for.
    wanted: Tensor  # Its share of the case's targets.
    rivals: Tensor  # The log sum of the odds of the case's known items.


class _Hits(NamedTuple):
    """The targets that the model puts in the top ten as known items, among those new to the user."""

    case: Tensor
    rank: Tensor
    score: Tensor


def fit_blend(bundle: Bundle, content: ContentModel, new: Candidates, cases: Cases) -> Tensor:
    """First the order among new items, then their level beside known ones, and then a margin.

    The margin shows new items as much as the known ones can spare, so that they get events.
    """
    rows, hits = _sample(bundle, content, new, cases)
    blend = F.one_hot(torch.tensor(PRODUCT), BLEND).double()
    if not rows.wanted.any():
        return blend.float()
    levels = torch.isin(torch.arange(BLEND), torch.tensor([LEVEL, CONSTANT]))
    blend = _most_likely(rows, blend, ~levels, among_new=True)
    shrunk = (torch.where(torch.arange(BLEND) == PRODUCT, share * blend, blend) for share in _PRODUCT_SHARES)
    blend = _most_likely(rows, max(shrunk, key=lambda each: _merit(rows, each)), levels, among_new=False)
    scores, margins = rows.inputs @ blend, _MARGINS[(_MARGINS >= 0) | (len(hits.case) >= _FEWEST_HITS)]
    blend[CONSTANT] -= next((m for m in margins if _lost(rows, scores - m, hits) <= _MOST_LOST), _MARGINS[-1])
    return blend.float()


def _sample(bundle: Bundle, content: ContentModel, new: Candidates, cases: Cases) -> tuple[_Rows, _Hits]:
    model, head, log, items = bundle.model, bundle.model.output_head, cases.histories, len(new.outputs)
    chosen = np.isin(cases.groups, np.random.default_rng(0).permutation(len(cases.firsts))[:_CASES])
    cases = cases.take(chosen & has_known_events(model, log, cases.starts, cases.ends))
    starts, ends = cases.starts[cases.firsts], cases.ends[cases.firsts]
    users = user_vectors(model, log, starts, ends, log.times[cases.targets[cases.firsts]])
    vectors, generator, rows, hits = head.search_vectors(), torch.Generator().manual_seed(0), [], []
    for some in np.array_split(
        np.arange(len(ends)), min(len(ends), 1 + len(ends) * items // _SCORES_AT_ONCE)
    ):
        first, spans, mine = int(some[0]), (starts[some], ends[some]), np.isin(cases.groups, some)
        wanted, seen = torch.zeros(len(some), items), torch.zeros(len(some), items, dtype=torch.bool)
        wanted[cases.groups[mine] - first, log.items[cases.targets[mine]]] = 1
        for number, span in enumerate(map(slice, *spans)):
            seen[number, log.items[span]] = True
        base = (head.search_queries(users[some]) @ vectors.T).cpu().masked_fill_(seen, -torch.inf)
        best, top = base.topk(min(10, items))
        row, rank = wanted.masked_fill_(seen, 0).gather(1, top).nonzero().T
        hits.append((row + first, rank, best[row, rank]))

        wanted = F.normalize(wanted, p=1)
        evidence = content.evidence(users[some], pasts_of(bundle.config, log, *spans), new)
        likeness = (each.clamp(min=0).square().square() for each in evidence[CONSTANT + 1 :: 2])
        likely = [evidence[PRODUCT].softmax(1), *(F.normalize(each, p=1) for each in likeness)]
        chances = (
            (_RIVALS * (torch.stack(likely).sum(0) + 1 / items)).clamp_(max=1).masked_fill_(wanted > 0, 1)
        )
        row, item = (
            (torch.rand(chances.shape, generator=generator) < chances.masked_fill_(seen, 0)).nonzero().T
        )
        inputs = torch.column_stack([each.expand(-1, items)[row, item] for each in evidence]).double()
        rows.append((row + first, inputs, 1 / chances[row, item], wanted[row, item], base.logsumexp(1)[row]))
    return _Rows(*map(torch.cat, zip(*rows, strict=True))), _Hits(*map(torch.cat, zip(*hits, strict=True)))


def _most_likely(rows: _Rows, start: Tensor, free: Tensor, among_new: bool) -> Tensor:
    """Changes the `free` weights. The likelihood is of the targets among new items, or among all."""
    cases, wanted, inputs = int(rows.case[-1]) + 1, rows.wanted.double(), rows.inputs[:, free]
    shares = wanted.new_zeros(cases).index_add_(0, rows.case, wanted)
    constant = torch.arange(BLEND)[free] == CONSTANT
    shift, scale = inputs.mean(0) * ~constant, 1 / (inputs.std(0, correction=0) + 0.02 + constant)
    inputs, first, sizes = (inputs - shift) * scale, rows.inputs @ start - rows.rivals, rows.weight.log()
    change = torch.zeros_like(shift, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=40, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    @torch.enable_grad()
    def loss() -> Tensor:
        optimizer.zero_grad()
        scores = first + inputs @ change
        odds = wanted.new_zeros(cases).index_add(0, rows.case, (scores + sizes).clamp(max=200).exp())
        total = (odds + 1e-300).log() if among_new else (_NEW_ODDS * odds).log1p() * (1 + 1 / _NEW_ODDS)
        value = (total @ shares - scores @ wanted + _PRIOR_CASES * change.square().sum()) / cases
        value.backward()
        return value

    optimizer.step(loss)
    blend, moved = start.clone(), change.detach() * scale
    blend[free] += moved
    blend[CONSTANT] -= moved @ shift
    return blend


def _ahead(rows: _Rows, scores: Tensor, case: Tensor, bar: Tensor) -> Tensor:
    """How many new items, other than its targets, each `case` can expect above its `bar`."""
    cases, values = torch.cat((case, rows.case)), torch.cat((bar.double(), scores))
    order = torch.from_numpy(np.lexsort((-values.numpy(), cases.numpy())))
    weights = F.pad(rows.weight.double() * (rows.wanted == 0), (len(case), 0))[order]
    before = weights.cumsum(0) - weights
    found = before - before[torch.searchsorted(cases[order], cases[order])]
    return _NEW_ODDS * found[order.argsort()[: len(case)]]


def _expected_gains(ranks: Tensor, ahead: Tensor) -> Tensor:
    """In NDCG@10, when a Poisson number of items come before each rank."""
    more = torch.arange(10).double()
    chances = torch.distributions.Poisson(ahead[:, None] + 1e-12).log_prob(more).exp()
    return (chances * gains((ranks[:, None] + more).flatten(), 10).view(-1, 10)).sum(1)


def _merit(rows: _Rows, blend: Tensor) -> float:
    scores, targets = rows.inputs @ blend, rows.wanted > 0
    ahead = _ahead(rows, scores, rows.case[targets], scores[targets])
    return float(_expected_gains(torch.zeros_like(ahead), ahead) @ rows.wanted[targets].double())


def _lost(rows: _Rows, scores: Tensor, hits: _Hits) -> float:
    if not len(hits.case):
        return 0.0
    kept = _expected_gains(hits.rank.double(), _ahead(rows, scores, hits.case, hits.score))
    return 1 - float(kept.sum() / gains(hits.rank.double(), 10).sum())
