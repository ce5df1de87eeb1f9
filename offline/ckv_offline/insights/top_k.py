"""Every user's recommendations, as the server would give them, written to Parquet."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.progress import progress
from ckv_offline.data.histories import Histories
from ckv_offline.files.sql import Connection, literal, scratch_database
from ckv_offline.tasks.next_item.new_items import NewItems, with_new_items
from ckv_offline.tasks.next_item.ranking import has_known_events, item_scores, widened

_BATCH_USERS = 4096
_BATCH_SCORES = 1 << 24


def check_output(out: Path, events: Path) -> None:
    if out.is_dir() or (out.exists() and events.exists() and out.samefile(events)):
        raise InputError(f"{out} is a directory or the event file itself; choose another --out")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise InputError(f"cannot write to {out.parent}")


def write_top_k(
    bundle: Bundle,
    histories: Histories,
    out: Path,
    device: torch.device,
    *,
    k: int,
    time: int,
    include_seen: bool | None = None,
) -> dict[str, int]:
    """Answers at `time`, which a later event counts as. `out` is replaced only by a whole file."""
    known, new = with_new_items(bundle, replace(histories, times=np.minimum(histories.times, time)))
    include_seen = bundle.rules.include_seen if include_seen is None else include_seen
    rows = 0
    try:
        with (
            scratch_database() as connection,
            tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as staged,
        ):
            connection.execute(
                """CREATE TABLE users (user INT, user_id VARCHAR);
                CREATE TABLE items (item INT, item_id VARCHAR);
                CREATE TABLE lists (user INT, rank INT, item INT, score FLOAT, popular BOOL)"""
            )
            for table, ids in (("users", known.user_ids), ("items", known.item_ids)):
                _insert(connection, table, {"number": np.arange(len(ids)), "id": np.array(ids, dtype=object)})
            for lists in _lists(bundle, known, new, device, k, time, include_seen):
                _insert(connection, "lists", lists)
                rows += len(lists["rank"])
            file = Path(staged, "top.parquet").absolute()
            connection.execute(
                f"""COPY (SELECT user_id, rank, item_id, score, if(popular, 'popular', 'model') AS source,
                    {literal(bundle.version)} AS model_version
                FROM lists JOIN users USING (user) JOIN items USING (item) ORDER BY lists.user, rank)
                TO {literal(str(file))} (FORMAT parquet, COMPRESSION zstd)"""
            )
            file.replace(out)
    except (OSError, duckdb.Error) as error:
        raise InputError(f"cannot write {out}: {str(error).splitlines()[0]}") from error
    warm = has_known_events(bundle.model, known, known.starts, known.ends)
    return {"users": len(known.user_ids), "popular_users": int((~warm).sum()), "rows": rows}


def _insert(connection: Connection, table: str, columns: dict[str, NDArray]) -> None:
    connection.register("batch", columns)
    connection.execute(f"INSERT INTO {table} FROM batch")
    connection.unregister("batch")


@torch.no_grad()
def _lists(
    bundle: Bundle,
    histories: Histories,
    new: NewItems | None,
    device: torch.device,
    k: int,
    time: int,
    include_seen: bool,
) -> Iterator[dict[str, NDArray]]:
    model, items = bundle.model.to(device).eval(), len(histories.item_ids)
    shares = F.pad(
        bundle.fallback / bundle.fallback.sum().clamp(min=1), (0, len(new.item_ids) if new else 0)
    ).to(device)
    # Many items are equally popular, so those lists are picked by place, with ties to the lower number.
    places = widened(-(-shares).argsort(stable=True).argsort().float()[None], histories)
    size = max(1, min(_BATCH_USERS, _BATCH_SCORES // items))
    for first in progress("top-k", range(0, len(histories.starts), size)):
        part = replace(
            histories,
            starts=histories.starts[first : first + size],
            ends=histories.ends[first : first + size],
        )
        warm = has_known_events(model, histories, part.starts, part.ends)
        cold, scores = torch.from_numpy(~warm).to(device), places.repeat(len(warm), 1)
        if warm.any():
            scores[~cold] = item_scores(
                model, histories, part.starts[warm], part.ends[warm], np.full(warm.sum(), time), new
            )
        if not include_seen:
            users = np.repeat(np.arange(len(warm)), part.lengths)
            scores[torch.from_numpy(users), torch.from_numpy(part.items[part.positions()])] = -torch.inf
        best, chosen = scores.topk(min(k, items))
        best[cold] = shares[chosen[cold].clamp(max=len(shares) - 1)].where(best[cold].isfinite(), -torch.inf)
        users, ranks = best.isfinite().cpu().numpy().nonzero()
        yield {
            "user": first + users,
            "rank": ranks + 1,
            "item": chosen.cpu().numpy()[users, ranks],
            "score": best.cpu().numpy()[users, ranks],
            "popular": ~warm[users],
        }
