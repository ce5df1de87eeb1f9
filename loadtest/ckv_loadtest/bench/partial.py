"""What a partial reply loses: a trained model's answers from its users' newest events, and from all."""

from typing import Any

import numpy as np

from ckv_loadtest.bench.harness import Options
from ckv_models.errors import InputError
from ckv_server.engine.core import Engine, Update
from ckv_server.engine.filters import NO_ITEMS, Filter
from ckv_server.engine.options import EngineOptions

_NEWEST = (256, 64, 16)
_K = 10
_TESTED_SHARE = 0.1


def run(options: Options) -> dict[str, Any]:
    """It predicts up to `users` events of the log's last tenth, each with more than 256 before it."""
    if not options.trained:
        raise InputError("this benchmark needs --bundle and --events")
    bundle, log = options.trained[0], options.trained[1].read_by(options.trained[0])
    starts, positions = np.repeat(log.starts, log.lengths), log.positions()
    times = log.times[positions]
    eligible = (positions - starts > max(_NEWEST)) & (times >= np.quantile(times, 1 - _TESTED_SHARE))
    if not len(
        cases := np.random.default_rng(0).permutation(np.flatnonzero(eligible))[: options.users or 2000]
    ):
        raise InputError(f"no event of the log's last tenth follows more than {max(_NEWEST)} of its user's")
    engine = Engine(bundle, EngineOptions(device=options.device))
    gains: dict[str, list[float]] = {}
    overlaps: dict[str, list[float]] = {}
    for start, target in zip(starts[cases], positions[cases], strict=True):
        end = log.visit_starts[log.visit_numbers(target + 1) - 1] if log.visits else target
        tokens = list(zip(log.times[start:end].tolist(), log.items[start:end].tolist(), strict=True))
        rankings = _rankings(engine, tokens, int(log.times[target]))
        for name, items in rankings.items():
            places = np.flatnonzero(items == log.items[target] % bundle.config.items)
            gains.setdefault(name, []).append(float((1 / np.log2(places + 2)).sum()))
            overlaps.setdefault(name, []).append(np.isin(rankings["whole"], items).sum() / _K)
    result: dict[str, Any] = {"cases": len(cases), "distinct_users": len(set(starts[cases]))}
    for name in gains:
        result |= {f"{name}_ndcg@10": np.mean(gains[name]), f"{name}_overlap": np.mean(overlaps[name])}
    return result


def _rankings(engine: Engine, tokens: list[tuple[int, int]], now: int) -> dict[str, Any]:
    """As a server makes them. The simplest rival is the popular items that it could fall back on."""
    seen, rankings = [item for _, item in engine.seen(tokens)], {}
    for name, newest in {"whole": 0, **{f"newest_{count}": count for count in _NEWEST}}.items():
        snapshot = engine.encoder(None, tokens, seen, newest=newest)
        vectors, [user] = engine.advance([Update(None, snapshot, (), None, now)])
        assert user
        wanted = Filter(_K, NO_ITEMS if engine.bundle.rules.include_seen else user.seen, trail=user.trail)
        if user.row is not None:
            rankings[name] = engine.search.search(vectors, [wanted])[0].items
    popular = engine.search.popular(wanted).items
    return dict.fromkeys(["whole", *(f"newest_{n}" for n in _NEWEST), "popular"], popular) | rankings
