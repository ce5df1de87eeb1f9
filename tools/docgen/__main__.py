"""`make docs`."""

from pathlib import Path

from ckv_offline.research.quality.run import QualityBenchmark
from ckv_offline.research.quality.suites import SUITES
from docgen import performance
from docgen.pages import pages

root = Path(__file__).parents[2]
for path, text in pages(root).items():
    path.write_text(text, "utf-8")

docs = root / "docs"
measured = performance.load(docs)
performance.plot(measured, docs / "results/performance.png")
if plot := QualityBenchmark(SUITES, docs).plot(measured["quality"]):
    (docs / "results/quality.png").write_bytes(plot)
