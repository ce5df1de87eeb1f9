"""What each generated page should hold."""

import re
from pathlib import Path

from ckv_loadtest.bench import figures
from ckv_offline.research.ablations.run import ABLATIONS
from ckv_offline.research.ablations.table import draw
from ckv_offline.research.quality.run import QualityBenchmark
from ckv_offline.research.quality.suites import SUITES
from docgen import commands, goals, metrics, readme, rpcs, settings

_REFERENCE = {"commands": commands, "settings": settings, "rpcs": rpcs, "metrics": metrics}
_MARKED = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _tables(docs: Path) -> dict[str, str]:
    """By the name of its marker."""
    measured = figures.load(docs)
    return {
        **figures.tables(measured),
        **QualityBenchmark(SUITES, docs).tables(measured["quality"]),
        **draw(measured["methods"], ABLATIONS),
        "goals": goals.render(measured["quality"]),
        "headline": readme.headline(measured),
        "highlights": readme.highlights(measured),
    }


def pages(root: Path) -> dict[Path, str]:
    """A marker that nothing fills is a `KeyError`."""
    docs = root / "docs"
    tables = _tables(docs)
    marked = {
        path: _MARKED.sub(lambda m: f"{m[1]}{tables[m[2]]}\n{m[3]}", text)
        for path in (root / "README.md", *docs.rglob("*.md"))
        if _MARKED.search(text := path.read_text("utf-8"))
    }
    return marked | {docs / f"reference/{name}.md": module.render() for name, module in _REFERENCE.items()}
