import re

import click
from click.testing import CliRunner

from ckv.main import cli


def sections():
    text = CliRunner().invoke(cli, ["--help"], catch_exceptions=False).stdout
    found = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", text)
    return {title: re.findall(r"(?m)^  ([a-z-]+) +\w", body) for title, body in found if title != "Options"}


def test_a_newcomers_commands_come_first_and_research_last():
    first, *_, last = sections().items()
    assert first == ("Start here", ["train", "evaluate", "ingest", "serve", "recommend"])
    assert last == ("Research", ["study", "methods", "quality", "bench"])


def test_every_command_is_listed_once():
    listed = [name for names in sections().values() for name in names]
    assert sorted(listed) == cli.list_commands(click.Context(cli))
