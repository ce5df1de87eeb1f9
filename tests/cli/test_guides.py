"""The README and the tutorial, typed into a shell block by block. Only their ports are changed."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ckv_offline.data.synthetic import write_synthetic_log
from service_harness import eventually, program

ROOT = Path(__file__).parents[2]
READY = re.compile(r" on (\S+), with metrics at http://(\S+)/metrics(?: and JSON at http://([^/\s]+))?.*\n")
USUAL_ADDRESSES = ("127.0.0.1:50051", "127.0.0.1:9464", "127.0.0.1:8080")
# CI runs make's targets itself, so here they need only exist.
PROLOGUE = f'make() {{ command make --dry-run -C "{ROOT}" "$@" >/dev/null; }}'


class Terminal:
    def __init__(self, shell, screen):
        self._shell, self._screen, self._addresses = shell, screen, {}

    def type(self, commands):
        """Returns what they printed. If they start a server, it waits for that, as the reader is told to."""
        start = len(self._screen.read_text())
        commands = commands.replace("--http-port 8080", "--http-port 0")
        commands = re.sub(r"127\.0\.0\.1:\d+", lambda usual: self._addresses[usual[0]], commands)
        self._shell.stdin.write(f"{{\n{commands}\n}} </dev/null\ntest $? = 0\necho '(done)'\n")
        self._wait_for(re.compile(r"\(done\)\n"), start)
        if commands.endswith("&\n"):
            self._shell.stdin.write(
                'while ! grep -q "with metrics at" "$SCREEN"; do kill -0 $!; sleep 0.1; done\n'
            )
            addresses = self._wait_for(READY, start).groups()
            self._addresses = dict(zip(USUAL_ADDRESSES, addresses, strict=True))
            self._shell.stdin.write(f"export CKV_TARGET={addresses[0]}\n")
        return self._screen.read_text()[start:].replace("(done)\n", "")

    def _wait_for(self, pattern, start):
        eventually(lambda: pattern.search(self._screen.read_text(), start) or self._shell.poll(), 900)
        found = pattern.search(text := self._screen.read_text(), start)
        assert found, text[start:]
        return found


@contextmanager
def terminal_in_a_clone(folder):
    (folder / "docs").symlink_to(ROOT / "docs")
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/activate").write_text(f'PATH="{Path(sys.executable).parent}:$PATH"')
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CKV_", "MAKE"))}
    env |= {
        "CKV_PORT": "0",
        "CKV_METRICS_PORT": "0",
        "no_proxy": "127.0.0.1",
        "SCREEN": str(folder / "screen"),
    }
    with (
        open(folder / "screen", "a") as screen,
        subprocess.Popen(
            ["bash", "-e", "-o", "pipefail"],
            cwd=folder,
            env=env,
            text=True,
            bufsize=1,
            start_new_session=True,
            stdin=subprocess.PIPE,
            stdout=screen,
            stderr=screen,
        ) as shell,
    ):
        try:
            terminal = Terminal(shell, folder / "screen")
            terminal.type(PROLOGUE)
            yield terminal
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def steps(page):
    """Each block of commands, and the output that is shown straight after it."""
    return re.findall(r"(?s)```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", (ROOT / page).read_text())


def wording(line):
    """Without the versions, products and figures, which depend on a machine's rounding."""
    line = re.sub(r"[0-9a-f]{16}|[a-z]+-\d\d\b|brand:\w+|[-+]?\d[\d,.]*(e[-+]\d+)?", "#", line)
    return " ".join(line.split())


def missing(shown, printed):
    """The first line that is shown, but was not printed in that order."""
    lines = map(wording, printed.splitlines())
    return next((line for line in shown.splitlines() if line != "..." and wording(line) not in lines), None)


def test_an_output_may_differ_in_its_figures_but_not_in_its_words_or_order():
    printed = "read 7 rows\nepoch 1\nveg-01  -0.5\nbetter; passed"
    assert missing("read 1,200 rows\n...\nfruit-12 3.25\nbetter; passed", printed) is None
    assert missing("worse; not passed", printed) == "worse; not passed"
    assert missing("epoch 1\nread 7 rows", printed) == "read 7 rows"


@pytest.mark.long
def test_the_readme_runs(tmp_path):
    write_synthetic_log(log := tmp_path / "events.csv", 43)
    log.write_text(log.read_text().replace("user-", ""))
    with terminal_in_a_clone(tmp_path) as terminal:
        printed = [terminal.type(commands) for commands, _ in steps("README.md")]
    assert printed[-1].startswith("From the model") and len(printed[-1].splitlines()) == 12


@pytest.mark.long
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    program("curl")
    with terminal_in_a_clone(tmp_path) as terminal:
        for commands, shown in steps("docs/tutorial.md"):
            printed = terminal.type(commands)
            print(commands, printed, sep="\n")  # With -s, for bringing the page up to date.
            assert missing(shown, printed) is None, printed
        terminal.type("wait $!")  # The server's exit status.
    encoders = re.findall(r"models/\w+day: model \w+, encoder (\w+)", (tmp_path / "screen").read_text())
    assert len(encoders) == 2 and encoders[0] == encoders[1]
