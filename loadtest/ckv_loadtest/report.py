"""A load test's result as JSON, as text, and as one self-contained HTML page."""

import base64
import html
import io
from typing import Any

from ckv_loadtest.tally import Tally

_PERCENTILES = [50.0, 75.0, 90.0, 95.0, 99.0, 99.5, 99.9, 99.99]
_STYLE = """body{font:16px/1.5 system-ui,sans-serif;max-width:52rem;margin:2rem auto;padding:0 1rem}
img{width:100%}table{border-collapse:collapse}td,th{padding:.2rem .8rem;text-align:right}
th{border-bottom:1px solid #999}.warning{background:#fff3cd;padding:.5rem .8rem}"""
_COLUMNS = {
    "offered_rate": "Offered /s",
    "achieved_rate": "Achieved /s",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "max_ms": "Max ms",
    "errors": "Errors",
    "generator_lag_p99_ms": "Generator lag p99 ms",
}


class Report:
    def __init__(self, trials: list[Tally], max_p99_ms: float | None) -> None:
        self._trials, self._bound = sorted(trials, key=lambda tally: tally.rate), max_p99_ms
        passed = [tally for tally in self._trials if max_p99_ms and tally.meets(max_p99_ms)]
        self._chosen = passed[-1] if passed else self._trials[0]
        self.result = self._chosen.summary()
        if max_p99_ms is not None:
            self._add_search(bool(passed))

    def _add_search(self, found: bool) -> None:
        result = self.result
        result["max_p99_ms"], result["max_rate"] = self._bound, result["offered_rate"] if found else None
        summaries = [tally.summary() for tally in self._trials]
        result["trials"] = [{key: s[key] for key in (*_COLUMNS, "generator_bound")} for s in summaries]
        above = [summary for summary in summaries if summary["target_rate"] > self._chosen.rate]
        if found and not above:
            result["warnings"].append("every rate that was tried passed; start from a higher --rate")
        elif found and above[0]["generator_bound"]:
            result["warnings"].append(
                "the load generator was the bottleneck at the next rate, so the server may do more"
            )

    def text(self) -> str:
        result, lines = self.result, []
        if self._bound is not None:
            highest = (
                f"{result['max_rate']:.0f} requests a second" if result["max_rate"] else "none that was tried"
            )
            lines.append(f"Highest rate with no errors and p99 within {self._bound:g} ms: {highest}.")
        codes = "".join(f", {count} {code}" for code, count in result["errors_by_code"].items())
        lines.append(
            f"{result['requests']:,} requests: {result['offered_rate']:.1f} a second offered, "
            f"{result['achieved_rate']:.1f} achieved, {result['errors']} errors{codes}."
        )
        if result["p50_ms"] is not None:
            names = {"p50": "p50", "p90": "p90", "p99": "p99", "p999": "p99.9", "max": "max"}
            figures = ", ".join(f"{name} {result[key + '_ms']:.2f}" for key, name in names.items())
            lines.append(f"Latency from the scheduled send, in ms: {figures}.")
        return "\n".join(lines)

    def html(self, target: str) -> str:
        header = "".join(f"<th>{name}</th>" for name in _COLUMNS.values())
        rows = "".join(
            "<tr>" + "".join(f"<td>{_cell(summary[key])}</td>" for key in _COLUMNS) + "</tr>"
            for summary in map(Tally.summary, self._trials)
        )
        return "\n".join(
            [
                '<!doctype html><html lang="en"><meta charset="utf-8"><title>Load test</title>',
                '<meta name="viewport" content="width=device-width">',
                f"<style>{_STYLE}</style>",
                f"<h1>Load test of {html.escape(target)}</h1>",
                *(f"<p>{html.escape(line)}</p>" for line in self.text().splitlines()),
                *(
                    f'<p class="warning">Warning: {html.escape(text)}.</p>'
                    for text in self.result["warnings"]
                ),
                f'<img alt="Latency plots" src="data:image/svg+xml;base64,{self._plots()}">',
                f"<table><tr>{header}</tr>{rows}</table></html>",
            ]
        )

    def _plots(self) -> str:
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogLocator

        panels = 2 + (len(self._trials) > 1)
        figure = Figure(figsize=(8, 2.8 * panels), layout="constrained")
        by_share, over_time, *by_rate = figure.subplots(panels)
        shares = _measurable(self.result["requests"] - self.result["errors"])
        tails = [100 / (100 - share) for share in shares]
        by_share.semilogx(tails, self._chosen.milliseconds_at(shares), marker="o")
        by_share.set_xticks(tails, [f"{share:g}" for share in shares])
        by_share.minorticks_off()
        by_share.set(
            title=f"Latency at {self.result['offered_rate']:.0f} requests a second", xlabel="percentile"
        )
        for share in (50, 99):
            points = self._chosen.timeline(share)
            over_time.plot([x for x, _ in points], [y for _, y in points], marker=".", label=f"p{share}")
        over_time.set(title="Latency through that run", xlabel="seconds")
        over_time.legend()
        for axes in by_rate:
            answered = [summary for summary in self.result["trials"] if summary["p99_ms"]]
            answered.sort(key=lambda summary: summary["offered_rate"])
            for key in ("p50", "p99"):
                axes.semilogy(
                    [s["offered_rate"] for s in answered], [s[f"{key}_ms"] for s in answered], "o-", label=key
                )
            axes.axhline(self._bound, color="grey", linestyle="--", label="bound")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.minorticks_off()
            axes.set(title="Latency against offered rate", xlabel="requests a second")
            axes.legend()
        for axes in (by_share, over_time):
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        for axes in figure.axes:
            axes.set_ylabel("ms")
            axes.grid(alpha=0.3)
        image = io.BytesIO()
        figure.savefig(image, format="svg")
        return base64.b64encode(image.getvalue()).decode()


def _measurable(replies: int) -> list[float]:
    """Further percentiles would only repeat the slowest reply."""
    return [share for share in _PERCENTILES if round(100 / (100 - share)) <= max(replies, 2)]


def _cell(value: Any) -> str:
    return "–" if value is None else f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
