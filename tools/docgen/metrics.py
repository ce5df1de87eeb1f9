"""The page of metrics, from the collectors that a server registers."""

from typing import Any
from unittest.mock import MagicMock

from ckv_offline.research.markdown import table
from ckv_server.metrics import Metrics
from ckv_server.scheduler.gauges import Gauges
from docgen.markdown import page, prose

_TYPES = {"histogram": "Histograms", "counter": "Counters", "gauge": "Gauges"}


def _label(name: str, family: Any) -> str:
    """With its values, if they exist from the start."""
    values = dict.fromkeys(sample.labels[name] for sample in family.samples)
    return f"`{name}`" + f": {', '.join(values)}" * bool(values)


def render() -> str:
    rows: dict[str, list[tuple[str, str, str]]] = {kind: [] for kind in _TYPES}
    # The client library has no public way to read the labels of a metric that has no series yet.
    for collector in (*Metrics().registry._collector_to_names, Gauges(MagicMock(), int)):
        for family in collector.collect():
            if family.name.startswith("ckv_"):
                names = getattr(collector, "_labelnames", None) or getattr(family, "_labelnames", ())
                name = family.name + "_total" * (family.type == "counter")
                labels = ", ".join(_label(label, family) for label in names)
                rows[family.type].append((f"`{name}`", labels, prose(family.documentation)))
    parts = [
        "Served at `/metrics` on `--metrics-port`, summed over workers, beside the usual `process_` metrics."
    ]
    for kind, title in _TYPES.items():
        parts += [f"## {title}", table(("Metric", "Labels", "Meaning"), sorted(rows[kind]))]
    return page("Metrics", *parts)
