"""Fitting the history head to a trained model.

Its network learns from the training events, and never sees the transformer, which has memorised them. The few
numbers that weigh the two against each other are then fitted on the validation cases, which neither has seen.

So validation flatters the head a little.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ckv_kernels.cpu.own_items import FEATURES
from ckv_models.heads.history import TREND_DAYS, HistoryHead, Own, segment_logsumexp
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Cases, Histories, Split
from ckv_offline.data.lengths import counting_up
from ckv_offline.data.trends import Trends
from ckv_offline.metrics.ranks import gains
from ckv_offline.tasks.next_item.ranking import has_known_events, trails_of, user_vectors

_LONGEST_DEFAULT = 4096
_TRAINING_CASES, _BLENDING_CASES, _AT_ONCE = 40_000, 3000, 64
_STEPS, _BATCH_CASES, _RATE = 1200, 192, 0.01
_RIVALS = 16  # Of a case's own items, about this many are kept for each of the `_LIKELY` features.
_LIKELY = [
    [*FEATURES].index(n)
    for n in ("followed the newest visit", "soon after the last few", "count, by 50 events")
]
_OTHER_RIVALS = 128
_STALEST = 0.1  # Of the time that the log spans.
_HEAVIEST_CASE = 10.0
_MARGINS, _NOTICED = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0), 0.995
_NO_PAST = 1e-6
_COLDEST = 0.05  # A temperature of zero or less would lose the transformer's order of the items.
_HOPELESS = 1e-3  # A target's chance hardly counts below this, since it is far from any reply.
_PRIOR_CASES = 3.0  # The blend's starting values weigh as much as this many cases.


def history_for(train: Histories) -> int:
    """Enough for the users who have nine in ten of the events, as a power of two."""
    lengths = np.sort(train.lengths)
    enough = lengths[np.searchsorted(lengths.cumsum(), 0.9 * lengths.sum())]
    return min(max(64, 1 << int(enough - 1).bit_length()), _LONGEST_DEFAULT)


def meets_new_items_again(train: Histories) -> float:
    """Of the last tenth's events, the share that repeat one of the user's items that is new in that tenth."""
    positions = train.positions()
    times, items = train.times[positions], train.items[positions]
    late = times > np.quantile(times, 0.9)
    new = late & ~np.isin(items, items[~late])
    pairs = (np.repeat(np.arange(len(train.starts)), train.lengths) * len(train.item_ids) + items)[new]
    return (len(pairs) - len(np.unique(pairs))) / max(1, late.sum())


def with_history_head(
    backbone: SequenceModel, history: int, split: Split, seed: int, own_new_items: bool = False
) -> SequenceModel:
    torch.manual_seed(seed)
    config = replace(backbone.config, head="history", history=history, own_new_items=own_new_items or None)
    model = SequenceModel(config).eval().requires_grad_(False)
    model.load_state_dict(backbone.state_dict(), strict=False)
    head, rng = model.output_head, np.random.default_rng(seed)
    assert isinstance(head, HistoryHead)
    trends = learn_from(split.train, model, rng)
    _fit_blend(model, head, _thinned(split.validation, rng), trends, backbone)
    return model


def learn_from(train: Histories, model: SequenceModel, rng: np.random.Generator) -> Trends:
    """Sets the head's trends and trains its network. The blend stays as it is."""
    head, trends, cases = model.output_head, Trends(train, TREND_DAYS), _training_cases(train, rng)
    assert isinstance(head, HistoryHead)
    head.trends.copy_(torch.from_numpy(trends.now()))
    _fit_network(
        model, head, cases.take(has_known_events(model, train, cases.starts, cases.ends)), trends, rng
    )
    model.round_weights()
    return trends


class _Rows(NamedTuple):
    """Some of the items that cases could have, case by case."""

    case: Tensor
    inputs: Tensor
    log_weight: Tensor  # Each row stands for this many, so that a sum over the rows estimates one over all.
    wanted: Tensor  # Its share of the case's targets.


def _training_cases(train: Histories, rng: np.random.Generator) -> Cases:
    """Users are drawn by the square root of their visits, so that no heavy one decides the result."""
    firsts = train.visit_numbers(train.starts + 1)  # A user's very first event has no past.
    later = np.maximum(train.visit_numbers(train.ends) - firsts, 0)
    users = np.repeat(np.arange(len(later)), later)
    visits = firsts[users] + counting_up(later)
    chosen = np.sort(np.argsort(rng.exponential(size=len(users)) * later[users] ** 0.5)[:_TRAINING_CASES])
    return train.cases(users[chosen], visits[chosen])


def _case_weights(cases: Cases) -> np.ndarray:
    """What NDCG@10 gives for all of a case's targets, each in first place. So large baskets weigh more."""
    sizes = np.bincount(cases.groups)
    ideal = np.cumsum(1 / np.log2(np.arange(2, 12)))[np.minimum(sizes, 10) - 1]
    return np.minimum(sizes / ideal, _HEAVIEST_CASE)


def _thinned(cases: Cases, rng: np.random.Generator) -> Cases:
    return cases.take(np.isin(cases.groups, rng.permutation(len(cases.firsts))[:_BLENDING_CASES]))


def _as_of_then(
    model: SequenceModel, head: HistoryHead, cases: Cases, trends: Trends
) -> Iterator[tuple[np.ndarray, Own, Tensor, Tensor]]:
    """A few cases' numbers, own items, trends, and their targets' [cases, items] shares.

    A served model's trends are as old as the model, so these are of a while before each case.
    """
    log, firsts = cases.histories, cases.firsts
    sizes = np.diff(firsts, append=len(cases))
    at_once = max(1, min(_AT_ONCE, (1 << 22) // model.config.output_items))
    ages = np.random.default_rng(0).random(len(firsts)) * _STALEST * trends.span
    for group, then in trends.before(log.times[cases.targets[firsts]] - ages.astype(np.int64)):
        for some in np.array_split(group, -(-len(group) // at_once)):
            own = head.own(trails_of(model, log, cases.starts[firsts[some]], cases.ends[firsts[some]]))
            rows = np.repeat(np.arange(len(some)), sizes[some])
            targets = cases.targets[firsts[some][rows] + counting_up(sizes[some])]
            wanted = np.zeros((len(some), model.config.output_items), np.float32)
            wanted[rows, log.items[targets]] = 1 / sizes[some][rows]
            yield some, own, torch.from_numpy(then), torch.from_numpy(wanted)


def _sampled(chances: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Which rows to keep, and their log weights. Every target is kept."""
    chances = chances.clamp(max=1).masked_fill_(wanted > 0, 1)
    kept = torch.rand_like(chances) < chances
    return kept, -chances[kept].log()


def _joined(parts: list[_Rows]) -> _Rows:
    rows = _Rows(*map(torch.cat, zip(*parts, strict=True)))
    order = rows.case.argsort(stable=True)
    return _Rows(*(column[order] for column in rows))


def _fit_network(
    model: SequenceModel, head: HistoryHead, cases: Cases, trends: Trends, rng: np.random.Generator
) -> None:
    """A softmax over the own items and one more class, with logit 0, for all the others."""
    parts = []
    for some, own, then, wanted in _as_of_then(model, head, cases, trends):
        users, likely = own.users, torch.column_stack((own.features[:, _LIKELY], torch.ones(len(own.items))))
        totals = likely.new_zeros(len(some), likely.shape[1]).index_add_(0, users, likely)
        shares = wanted[users, own.items]
        kept, log_weight = _sampled(_RIVALS * (likely / (totals[users] + 1e-9)).sum(1), shares)
        inputs = head.inputs(own.features[kept], then[own.items[kept]])
        parts.append(_Rows(torch.from_numpy(some)[users[kept]], inputs, log_weight, shares[kept]))
    rows = _joined(parts)
    head.shift.copy_(rows.inputs.mean(0))
    head.scale.copy_(1 / (rows.inputs.std(0, correction=0) + 0.1))
    rows.inputs.sub_(head.shift).mul_(head.scale)
    present, sizes = (each.numpy() for each in rows.case.unique_consecutive(return_counts=True))
    weights = _case_weights(cases)[present]
    firsts, network = np.cumsum(sizes) - sizes, head.network.requires_grad_()
    steps = min(_STEPS, 30 * len(sizes) // _BATCH_CASES + 50)
    optimizer = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=steps, pct_start=0.1)
    drawn = rng.choice(len(sizes), (steps, _BATCH_CASES), p=weights / weights.sum())
    with torch.enable_grad():
        for step in range(steps):
            batch = drawn[step]
            case = torch.from_numpy(np.repeat(np.arange(_BATCH_CASES), sizes[batch]))
            places = torch.from_numpy(firsts[batch][case] + counting_up(sizes[batch]))
            odds = network(rows.inputs.index_select(0, places))[:, 0]
            total = torch.nn.functional.softplus(segment_logsumexp(odds + rows.log_weight[places], case))
            optimizer.zero_grad()
            ((total.sum() - odds @ rows.wanted[places]) / _BATCH_CASES).backward()
            optimizer.step()
            schedule.step()
    network.requires_grad_(False).zero_grad()


def _fit_blend(
    model: SequenceModel, head: HistoryHead, cases: Cases, trends: Trends, backbone: SequenceModel
) -> None:
    """By the likelihood of the targets among all items. A row's inputs are its product, odds and trends."""
    log, firsts = cases.histories, cases.firsts
    asked = log.times[cases.targets[firsts]]
    vectors = user_vectors(backbone, log, cases.starts[firsts], cases.ends[firsts], asked).cpu()
    own_parts, other_parts, weights = [], [], _case_weights(cases)
    for some, own, then, wanted in _as_of_then(model, head, cases, trends):
        wanted *= torch.from_numpy(weights[some, None] / weights.mean())
        case, products, at = (
            torch.from_numpy(some),
            vectors[some] @ head.item_vectors.T,
            (own.users, own.items),
        )
        inputs = torch.column_stack((products[at], head.odds(own.features, then[own.items]), then[own.items]))
        own_parts.append(_Rows(case[at[0]], inputs, torch.zeros(len(inputs)), wanted[at]))
        chances = _OTHER_RIVALS * (products.softmax(1) + then.mean(1) / len(then))
        chances[at] = wanted[at] = 0
        # A server's items all have a past. Here one with none is known only because it has a future.
        unborn = then[:, -1] < _NO_PAST
        chances[:, unborn] = wanted[:, unborn] = 0
        kept, log_weight = _sampled(chances, wanted)
        row, item = kept.nonzero().T
        inputs = torch.column_stack((products[kept], torch.zeros(len(row)), then[item]))
        other_parts.append(_Rows(case[row], inputs, log_weight, wanted[kept]))
    mine, others = _joined(own_parts), _joined(other_parts)
    alone = _ndcg(others.inputs[:, 0], others)
    _maximise(head, mine, others, [head.temperature, head.blend, head.trend_weights])
    # The bias alone decides what becomes of new items, so it stays only if it helps them.
    if _ndcg(_base(head, others), others) <= alone or head.temperature < _COLDEST:
        head.trend_weights.zero_()
        _maximise(head, mine, others, [head.temperature, head.blend])
        head.temperature.clamp_(min=_COLDEST)
    _favour_own_items(head, mine, others)


def _favour_own_items(head: HistoryHead, mine: _Rows, others: _Rows) -> None:
    """By the widest margin that is about as good as any in NDCG, which the likelihood does not see.

    The widest, because what the transformer knows of items ages faster than users' habits do.
    """
    rows, fitted, merits = _joined([mine, others]), float(head.blend[3]), []
    order = torch.cat((mine.case, others.case)).argsort(stable=True)
    for margin in _MARGINS:
        head.blend[3] = fitted + margin
        ours = head.raised(_base(head, mine), mine.inputs[:, 1], mine.case)
        merits.append(_ndcg(torch.cat((ours, _base(head, others)))[order], rows))
    head.blend[3] = fitted + max(
        m for m, merit in zip(_MARGINS, merits, strict=True) if merit >= _NOTICED * max(merits)
    )


def _base(head: HistoryHead, rows: _Rows) -> Tensor:
    return head.temperature * rows.inputs[:, 0] + head.trend_bias(rows.inputs[:, 2:])


def _ndcg(scores: Tensor, rows: _Rows) -> float:
    """About the sum over the cases of NDCG@10."""
    order = torch.from_numpy(np.lexsort((-scores.numpy(), rows.case.numpy())))
    weights = rows.log_weight[order].exp().double()
    ahead = weights.cumsum(0) - weights
    return float(
        gains(ahead - ahead[torch.searchsorted(rows.case, rows.case)], 10) @ rows.wanted[order].double()
    )


def _maximise(head: HistoryHead, mine: _Rows, others: _Rows, fitted: list[nn.Parameter]) -> None:
    first = [parameter.requires_grad_().detach().clone() for parameter in fitted]
    optimizer = torch.optim.LBFGS(fitted, max_iter=30, tolerance_change=1e-5, line_search_fn="strong_wolfe")

    def likelihood(scores: Tensor, rows: _Rows, total: Tensor) -> Tensor:
        hits = rows.wanted > 0
        return ((scores[hits] - total[rows.case[hits]]).exp() + _HOPELESS).log() @ rows.wanted[hits]

    @torch.enable_grad()
    def loss() -> Tensor:
        optimizer.zero_grad()
        ours, rest = head.raised(_base(head, mine), mine.inputs[:, 1], mine.case), _base(head, others)
        own_total = segment_logsumexp(ours, mine.case)
        shares = (rest + others.log_weight - own_total[others.case]).clamp(max=60).exp()
        total = own_total + torch.zeros_like(own_total).index_add(0, others.case, shares).log1p()
        moved = sum((now - then).square().sum() for now, then in zip(fitted, first, strict=True))
        value = _PRIOR_CASES * moved - likelihood(ours, mine, total) - likelihood(rest, others, total)
        value = value / len(total)
        value.backward()
        return value

    optimizer.step(loss)
    head.requires_grad_(False).zero_grad()
