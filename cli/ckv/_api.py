"""Training, evaluating and recommending from Python. docs/python.md is its manual."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from time import time_ns
from typing import Any

import click
import numpy as np
import torch
from numpy.typing import NDArray

from ckv import evaluating, models, options
from ckv._calling import as_a_guest, call, source
from ckv._in_process import InProcess
from ckv_models.bundle import Bundle
from ckv_models.devices import resolve_device
from ckv_models.errors import InputError
from ckv_offline.api import vectors_of_items, vectors_of_users
from ckv_offline.files.catalogue import read_catalogue
from ckv_offline.files.event_file import read_events, read_log
from ckv_offline.files.frames import Frame, is_table
from ckv_offline.files.options import ReadOptions
from ckv_store.events import ItemUpdate
from collectivekv import Event, RecommendRequest, ScoredItem, TagFilter, _messages
from collectivekv._types import Time
from collectivekv.v1 import recommender_pb2 as pb

File = str | os.PathLike[str]
Data = Any
"""A path, or a pandas, Polars or Arrow table."""

_READING = click.command()(options.reading(lambda reading: reading))


class Model:
    """A trained model, from `ckv.train` or `ckv.load`."""

    def __init__(self, bundle: Bundle, catalogue: Sequence[ItemUpdate], device: torch.device, /) -> None:
        """Not public."""
        self._bundle, self._catalogue, self._device = bundle, catalogue, device
        if bundle.content:
            bundle.content.check_vectors(catalogue)

    def __repr__(self) -> str:
        return f"<ckv.Model {self.version}: {self._bundle.config.kind}, {len(self._bundle.item_ids):,} items>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._bundle, self._catalogue, self._device)

    @property
    def version(self) -> str:
        """The `model_version` of a server's replies."""
        return self._bundle.version

    def save(self, path: File) -> None:
        """Writes the bundle that `ckv serve` and `ckv.load` read. It does not hold the catalogue."""
        self._bundle.save(Path(path).expanduser())

    def recommend(
        self,
        history: Iterable[str | Event] | Data,
        k: int = 10,
        *,
        time: Time | None = None,
        include_seen: bool | None = None,
        exclude_item_ids: Sequence[str] = (),
        allow: Sequence[str] | None = None,
        tags: TagFilter | None = None,
        context: Mapping[str, str] | None = None,
        max_per_tag: Mapping[str, int] | None = None,
        boosts: Mapping[str, float] | None = None,
        include_tags: bool = False,
        **reading: Any,
    ) -> list[ScoredItem]:
        """What a server would answer. `history` is item ids or events, oldest first, or one user's rows.

        The other arguments are `Client.recommend`'s, and the flags that say how to read the rows.
        """
        if (tags or max_per_tag or boosts or include_tags) and not self._catalogue:
            raise InputError("tags come from a catalogue; give the model one with ckv.load(model, items=...)")
        request = RecommendRequest(
            "",
            k,
            time=time,
            include_seen=include_seen,
            exclude_item_ids=exclude_item_ids,
            allow=allow,
            tags=tags,
            context=context,
            max_per_tag=max_per_tag,
            boosts=boosts,
            include_tags=include_tags,
        )
        message = _messages.recommend_message(request)
        message.events.extend(self._session(history, reading))
        if len({event.user_id for event in message.events} - {""}) > 1:
            raise InputError("history has the events of several users; pass one user's")
        for event in message.events:
            event.user_id = ""
        return _messages.scored_items(self._server.recommend(message))

    def item_vectors(self) -> tuple[list[str], NDArray[np.float32]]:
        """The ids, and a row for each. A row's inner product with a user's is the item's score."""
        return vectors_of_items(self._bundle)

    def user_vectors(
        self, events: Data, *, time: Time | None = None, **reading: Any
    ) -> tuple[list[str], NDArray[np.float32]]:
        """The ids of the users who have an event that the model knows, and a row for each."""
        bundle, stamp = self._bundle.for_next_item("user_vectors"), _messages.timestamp(time)
        how = self._reading(reading)
        with as_a_guest():
            log = read_log(source("events", events), how)
            bundle.model.to(self._device)
            try:
                return vectors_of_users(bundle, log, stamp.ToMicroseconds() if stamp else time_ns() // 1000)
            finally:
                bundle.model.cpu()

    @cached_property
    def _server(self) -> InProcess:
        return InProcess(self._bundle, self._catalogue, self._device)

    def _reading(self, flags: Mapping[str, Any]) -> ReadOptions:
        click_model = bool(self._bundle.config.click)
        return replace(call(_READING, {}, flags), rules=self._bundle.rules, keeps_non_clicks=click_model)

    def _session(self, history: Any, reading: Mapping[str, Any]) -> list[pb.Event]:
        if not (isinstance(history, str | os.PathLike) or is_table(history)):
            if reading:
                raise TypeError(f"unexpected argument {min(reading)!r}")
            return _messages.event_messages(
                each if isinstance(each, Event) else Event(item_id=_messages.text("each of history", each))
                for each in history
            )
        rows, how = source("history", history), replace(self._reading(reading), one_user=True)
        if isinstance(rows, Frame) and not len(history):
            return []
        messages = []
        with read_events(rows, how) as file:
            if (users := file.summary.users) > 1:
                raise InputError(f"history has the events of {users:,} users; pass one user's")
            for _, item_id, time, event_id, event_type in (e for some in file.events(1000) for e in some):
                messages.append(pb.Event(item_id=item_id, event_id=event_id, event_type=event_type))
                if time is not None:
                    messages[-1].time.FromMicroseconds(time)
        return messages


def train(events: Data, **flags: Any) -> Model:
    """As `ckv train`, whose flags are the arguments. With `out` it saves the model, and can resume."""
    with _scratch(flags) as (folder, given):
        bundle = call(models.train, {"events": events}, given | {"out": given.get("out") or folder / "out"})
    bundle.model.cpu().eval().requires_grad_(False)
    items = flags.get("items") if bundle.content else None  # A click model's are only categories.
    catalogue = () if items is None else read_catalogue(source("items", items))
    return Model(bundle, catalogue, resolve_device(flags.get("device") or "auto"))


def evaluate(model: Model | File, events: Data, **flags: Any) -> dict[str, Any]:
    """What `ckv evaluate --json` prints. Its flags are the arguments."""
    with _scratch(flags | {"bundle": model}) as (_, given):
        arguments = {"bundle": Path(given.pop("bundle")).expanduser(), "events": events}
        return dict(call(evaluating.evaluate, arguments, given))


def load(
    model: File | Model, *, items: Data = None, tag_cols: Sequence[str] | str = (), device: str = "auto"
) -> Model:
    """A saved model. `items` is a catalogue, as for `ckv catalogue load`, which `recommend` then follows."""
    if tag_cols and items is None:
        raise TypeError("tag_cols needs items")
    bundle = model._bundle if isinstance(model, Model) else Bundle.load(Path(model).expanduser())
    names = tag_cols.split(",") if isinstance(tag_cols, str) else tag_cols
    catalogue = () if items is None else read_catalogue(source("items", items), tag_cols=names)
    return Model(bundle, catalogue, resolve_device(device))


@contextmanager
def _scratch(flags: Mapping[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A temporary folder, and the flags with each model saved there."""
    with tempfile.TemporaryDirectory(prefix="ckv-") as folder:
        saved = {name: Path(folder, name) for name, value in flags.items() if isinstance(value, Model)}
        for name, path in saved.items():
            flags[name].save(path)
        yield Path(folder), {**flags, **saved}
