"""Draws what `compare` has measured, as how many times faster than the best peer Tickwire is."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tickwire", "axes.spines.top": False,
                            "axes.spines.right": False, "font.family": "sans-serif"})
FASTER, SLOWER, ROUND = "#1f77b4", "#d95f02", "#777777"
LABEL = "Speed, as a multiple of the best peer's"
KEY = "large: ratio of the medians; small: each round"


def size(n):
    unit = min((n.bit_length() - 1) // 10, 2)
    return f"{n >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def speeds(row, times):
    """The ratio of the medians, and that of each round."""
    pairs = [(median(row.ours), median(row.theirs)), *zip(row.ours, row.theirs)]
    overall, *rounds = (theirs / ours if row.workload in times else ours / theirs for ours, theirs in pairs)
    return overall, rounds


def ratio_axis(axis):
    axis.set_major_locator(FixedLocator([0.25, 0.5, 1, 2, 4, 8]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))


def save(figure, path):
    figure.savefig(path, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})


def headline(rows, times, path):
    figure = Figure(figsize=(7.5, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for end, marker, color in (("fast", "o", FASTER), ("slow", "s", ROUND)):
        ratios = [getattr(row, end) ** (-1 if row.workload in times else 1) for row in rows]
        axes.plot(ratios, range(len(rows)), marker, color=color, label=f"{end} rounds of each")
    axes.grid(axis="y", color="#eeeeee")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    axes.set_yticks(range(len(rows)), [
        f"{row.workload}, {f'{row.n:,} posted' if row.workload == 'match' else size(row.n)}{row.variant}" for row in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=LABEL)
    ratio_axis(axes.xaxis)
    save(figure, path)


def sweep(rows, times, path):
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        overall, rounds = speeds(row, times)
        axes.plot([row.n] * len(rounds), rounds, ".", color=ROUND, markersize=3)
        axes.plot(row.n, overall, "o", color=FASTER if overall >= 1 else SLOWER)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel=f"Message size in a ping-pong\n({KEY})", ylabel=LABEL)
    ticks = [1 << shift for shift in range(2, 27, 4)]
    axes.set_xticks(ticks, map(size, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    ratio_axis(axes.yaxis)
    save(figure, path)
