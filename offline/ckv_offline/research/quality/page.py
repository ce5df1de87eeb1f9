"""The results as JSON, Markdown tables and a plot."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from ckv_models.errors import InputError
from ckv_offline.research.artifacts import write_whole
from ckv_offline.research.quality.cells import Results, Suite

_MARKED = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write_report(suites: Sequence[Suite], results: Results, out: Path) -> str:
    """Writes quality.json, quality.md and quality.png, and returns the Markdown."""
    text = "\n\n".join(f"## {name}\n\n{body}" for name, body in _tables(suites, results).items())
    write_whole(out / "quality.json", _json(results))
    write_whole(out / "quality.md", f"{text}\n\n![Quality against bytes](quality.png)\n".encode())
    write_whole(out / "quality.png", _plot(suites, results))
    return text


def check_docs(docs: Path) -> None:
    if not (docs / "quality.md").is_file():
        raise InputError(f"{docs} holds no quality.md to fill in")


def redraw(suites: Sequence[Suite], results: Results, docs: Path) -> None:
    """Rewrites what lies between the page's markers. Cells that `results` lacks keep their figures."""
    kept, page = docs / "benchmarks" / "quality.json", docs / "quality.md"
    known = (json.loads(kept.read_bytes()) if kept.exists() else {}) | results
    results = {c.name: known[c.name] for suite in suites for c in suite.cells if c.name in known}
    tables = _tables(suites, results)

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{tables[match[2]]}\n{match[3]}" if match[2] in tables else match[0]

    write_whole(kept, _json(results))
    write_whole(page, _MARKED.sub(fill, page.read_text("utf-8")).encode())
    write_whole(docs / "quality.png", _plot(suites, results))


def _json(results: Results) -> bytes:
    """One cell to a line."""
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _own(suite: Suite, results: Results) -> Results:
    return {cell.name: results[cell.name] for cell in suite.cells if cell.name in results}


def _tables(suites: Sequence[Suite], results: Results) -> dict[str, str]:
    return {name: draw(_own(suite, results)) for suite in suites for name, draw in suite.tables.items()}


def _plot(suites: Sequence[Suite], results: Results) -> bytes:
    figure = Figure(figsize=(9, 4.5 * len(suites)), layout="constrained")
    for suite, axes in zip(suites, figure.subplots(len(suites), squeeze=False)[:, 0], strict=True):
        axes.set(xscale="log", xlim=(0.25, 150), xlabel="code bytes, in percent of fp16 K and V")
        axes.set_xticks([0.4, 0.8, 2, 5, 10, 25, 50, 100])
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.set_title(suite.task.replace("-", " ").capitalize())
        axes.grid(color="#e4e4e4")
        if own := _own(suite, results):
            suite.plot(axes, own)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
