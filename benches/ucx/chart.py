"""Draws the comparison's table: `benches/ucx/run | python benches/ucx/chart.py docs/ucx.svg`."""

import re
import sys

from matplotlib import pyplot, rcParams

ROW = re.compile(r"\| (.+?) \| ([\d.]+) ±\d+% \| ([\d.]+) ±\d+% \| ([\d.]+) \|")


def main() -> None:
    lines = sys.stdin.read().splitlines()
    rows = [found.groups() for found in map(ROW.match, lines) if found]
    if len(sys.argv) != 2 or not rows:
        sys.exit(__doc__)
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 0.28 * len(rows) + 1.3), layout="constrained")
    names = [row[0] for row in rows]
    ucx, ours = ([float(row[column]) for row in rows] for column in (1, 2))
    axes.hlines(range(len(rows)), ours, ucx, color="0.8", zorder=1)
    axes.scatter(ucx, names, color="0.45", label="UCX")
    axes.scatter(ours, names, color="#0b6fb8", label="cuda-ipc-cache")
    for place, (row, end) in enumerate(zip(rows, map(max, ucx, ours), strict=True)):
        axes.text(1.35 * end, place, f"{float(row[3]):,.1f}x", verticalalignment="center")
    axes.set(xscale="log", xlabel="Nanoseconds an operation or a block; less is better")
    axes.set_xlim(right=8 * max(ucx))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.suptitle(lines[0], fontsize=10)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
