"""The entry point. Every failure that a user can fix ends here, as one line and exit status 1."""

import logging
import os
import sys
from importlib import import_module

import click

from ckv_models.cores import share_the_cpu
from ckv_models.errors import InputError
from ckv_store.events import StoreError

_MODULES = (
    *("models", "compression", "exporting", "insights", "serving", "trials", "benchmarks"),
    *("studies", "methods", "quality"),
)
_SECTIONS = {
    "Start here": ("train", "evaluate", "ingest", "serve", "recommend"),
    "Run a service": ("model", "catalogue", "user", "store"),
    "Try and size a service": ("demo", "loadtest", "size", "replay", "audit-deletion"),
    "Work with a bundle": ("inspect", "top-k", "explain", "onboarding", "compress", "export"),
    "Research": ("study", "methods", "quality", "bench"),
}


class _Commands(click.Group):
    """Imports modules only until it finds the command, so that no everyday one loads the research code."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in _MODULES:
            if cmd_name not in self.commands:
                for command in import_module(f"ckv.{module}").COMMANDS:
                    self.add_command(command)
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self.get_command(ctx, "")
        return super().list_commands(ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(200)) for n in names]
                )


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="collectivekv")
def cli() -> None:
    """Sequential recommendation from a KV cache of about 4 bytes per event and layer."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    share_the_cpu()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    for library in ("faiss", "numba"):
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        cli(prog_name="ckv")
    except (InputError, StoreError) as error:
        sys.exit(f"Error: {' '.join(str(error).splitlines())}")
