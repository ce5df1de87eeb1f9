"""`ckv export`."""

from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--format", type=click.Choice(["vllm"]), required=True, help="What is to load the model.")
@click.option("--out", type=PATH, required=True, help="The model directory to write.")
@options.as_json
def export(bundle: Path, format: str, out: Path, as_json: bool) -> None:
    """Write a SASRec bundle as a model that vLLM loads."""
    from ckv_models.bundle import Bundle
    from ckv_vllm import exported

    loaded = exported.export(Bundle.load(bundle), out)
    config, limit = loaded.config, exported.history_limit(loaded.config)
    result = {
        "model_version": loaded.version,
        "kv": "collective" if config.codes else "full",
        "items": config.items,
        "max_events": limit,
    }
    text = (
        f"{out}: model {loaded.version}, for prompts of up to {limit:,} events\n"
        f"  an item's token is its place among the {config.items:,} in items.json"
    )
    if not config.codes:
        text += "\n  it has a full cache, so it runs without the connector; `ckv compress` gives it codes"
    report(result, text, as_json)


COMMANDS = (export,)
