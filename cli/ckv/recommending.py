"""`ckv recommend`."""

from typing import Any

import click

from ckv import options
from ckv.options import connected, report, table
from collectivekv._channel import Endpoint


class _Rule(click.ParamType):
    """The number follows the last `=`, since a tag may hold one."""

    def __init__(self, name: str, number: click.ParamType) -> None:
        self.name, self._number = name, number

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, Any]:
        tag, mark, number = value.rpartition("=")
        if not mark:
            self.fail(f"{value!r} is not {self.name}", param, ctx)
        return tag, self._number.convert(number, param, ctx)


@click.command()
@click.argument("user")
@click.option("--k", type=click.IntRange(1, 2**31 - 1), default=10, show_default=True, help="How many items.")
@click.option(
    "--max-per-tag",
    type=_Rule("PREFIX=N", click.IntRange(1, 2**31 - 1)),
    multiple=True,
    help="The most items for each tag with a prefix, as in brand:=2. Repeatable.",
)
@click.option(
    "--boost",
    type=_Rule("TAG=ADD", click.FLOAT),
    multiple=True,
    help="Add to a tag's scores, as in sale=0.5. Repeatable.",
)
@click.option("--include-tags", is_flag=True, help="Show each item's tags.")
@options.endpoint
@options.as_json
def recommend(
    user: str,
    k: int,
    max_per_tag: tuple[tuple[str, int], ...],
    boost: tuple[tuple[str, float], ...],
    include_tags: bool,
    endpoint: Endpoint,
    as_json: bool,
) -> None:
    """Ask a server for a user's recommendations."""
    limits = dict(sorted(max_per_tag, reverse=True))  # Of one prefix's limits, the least holds.
    boosts = {tag: sum(add for other, add in boost if other == tag) for tag, _ in boost}
    with connected(endpoint) as client:
        reply = client.recommend(user, k, max_per_tag=limits, boosts=boosts, include_tags=include_tags)
    source = "the model" if reply.source == "model" else "popularity, as the user has no usable history"
    keys = ("item_id", "score", "tags")[: 2 + include_tags]
    rows = [
        ["item", "score", "tags"],
        *([i.item_id, f"{i.score:.4f}", "|".join(i.tags)] for i in reply.items),
    ]
    result = {
        "items": [{key: getattr(item, key) for key in keys} for item in reply.items],
        "source": reply.source,
        "model_version": reply.model_version,
    }
    shown = table([row[: len(keys)] for row in rows])
    report(result, f"From {source} (version {reply.model_version}):\n{shown}", as_json)
