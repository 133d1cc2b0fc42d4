"""Draws the chart of the density benchmark."""

import matplotlib as mpl
from matplotlib.figure import Figure

PANELS = (
    ("Total throughput, IOPS", lambda row: sum(row["iops"])),
    ("Worst share error, points", lambda row: row["error"]),
    ("Protected guest's p99 latency, ms", lambda row: row["p99_ms"]),
)
STYLES = {
    "unmanaged": {"color": "#777777", "marker": "s", "linestyle": ":"},
    "virsh blkiotune": {"color": "#d55e00", "marker": "^", "linestyle": "--"},
    "vm-iopolicy": {"color": "#0072b2", "marker": "o"},
}


def draw(crowds, path):
    """`crowds` maps a number of busy guests to the results of each mode."""
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for axes, (title, figure_of) in zip(panels, PANELS, strict=True):
        for mode in next(iter(crowds.values())):
            heights = [figure_of(rows[mode]) for rows in crowds.values()]
            axes.plot(list(crowds), heights, label=mode, **STYLES[mode])
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="Busy guests", xticks=list(crowds), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(loc="lower left", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
