"""A finding's plot as an image that a page can hold."""

import base64
import io

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ckv_offline.research.studies.finding import Bars, Lines

_STYLE = {
    "font.size": 9,
    "svg.hashsalt": "collectivekv",  # The same findings give the same page.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}


def image_url(plot: Bars | Lines) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        rows = len(plot.labels) * (len(plot.series) + 1) if isinstance(plot, Bars) else 0
        height = max(1.8, 0.8 + 0.11 * rows) if rows else max(2.9, 0.2 * len(plot.series))
        figure = Figure(figsize=(7.6, height), layout="constrained")
        axes = figure.subplots()
        if isinstance(plot, Bars):
            _bars(axes, plot)
        else:
            _lines(axes, plot)
        if len(plot.series) > 1:
            figure.legend(loc="outside right upper")
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _bars(axes: Axes, plot: Bars) -> None:
    places, thickness = np.arange(len(plot.labels)), 0.8 / len(plot.series)
    for number, (name, values) in enumerate(plot.series.items()):
        axes.barh(places - 0.4 + (number + 0.5) * thickness, values, thickness, label=name)
    axes.set_yticks(places, plot.labels)
    axes.invert_yaxis()
    axes.set_xlabel(plot.unit)
    axes.grid(axis="x")


def _lines(axes: Axes, plot: Lines) -> None:
    for name, (x, y) in plot.series.items():
        (line,) = axes.plot(x, y, marker="o" if len(x) < 20 else "", markersize=4, label=name)
        if name in plot.dashed:
            axes.plot(*plot.dashed[name], linestyle="--", linewidth=1, color=line.get_color())
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label, yscale="log" if plot.log_y else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid()
