"""The entry point. Every failure that a user can fix ends here, as one line and exit status 1."""

import logging
import os
import sys

import click

from ckv import benchmarks, compression, exporting, insights, methods, models, quality, serving, trials
from ckv_models.errors import InputError
from ckv_store.events import StoreError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="collectivekv")
def cli() -> None:
    """Sequential recommendation from a KV cache of about 4 bytes per event and layer."""


for group in (models, compression, exporting, insights, methods, quality, serving, trials, benchmarks):
    for command in group.COMMANDS:
        cli.add_command(command)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    for library in ("faiss", "numba"):
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        cli(prog_name="ckv")
    except (InputError, StoreError) as error:
        sys.exit(f"Error: {' '.join(str(error).splitlines())}")
