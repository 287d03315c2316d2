"""The model table as a picture: a panel for each workload, with each contender's share of the floor."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from modelzoo.throughput.timing import Timing

_COLORS = ("#1f6feb", "#c3cad3", "#7d8794", "#d9822b")


def draw(panels: Mapping[str, Mapping[str, Timing]], title: str, path: Path) -> None:
    """`panels` holds, by workload and then by shape, seconds per token."""
    shapes = list(next(iter(panels.values())))
    peers = {peer: None for panel in panels.values() for timing in panel.values() for peer in timing.peers}
    colors = dict(zip(("modelzoo", *peers), _COLORS, strict=False))
    figure = Figure(figsize=(1.5 + 3.2 * len(panels), 1.4 + 0.75 * len(shapes)), layout="constrained")
    handles = {}
    for axes, (workload, panel) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for place, timing in enumerate(panel.values()):
            times = {"modelzoo": timing.ours, **timing.peers}
            for index, (name, time) in enumerate(times.items()):
                centre = place + 0.8 / len(times) * (index - (len(times) - 1) / 2)
                handles[name] = axes.barh(centre, (timing.floor or 0) / time, 0.75 / len(times), color=colors[name])
                axes.bar_label(handles[name], [f"{1 / time:,.0f}"], padding=3, fontsize=9)
        axes.set(title=workload.capitalize(), xlim=(0, 1.12), ylim=(len(shapes) - 0.5, -0.5), xticks=[0, 0.5, 1])
        axes.set_yticks(range(len(shapes)), shapes if axes is figure.axes[0] else [""] * len(shapes))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.tick_params(left=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Tokens per second, and share of the hardware's floor: {title}")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "modelzoo"}):
        figure.savefig(path)
