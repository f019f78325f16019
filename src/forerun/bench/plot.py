"""The speed-ups, and the cost of a step by tree size."""

import io
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from forerun.bench.machine import CONTEXT
from forerun.bench.race import BASELINE
from forerun.ownership import PLOT_MARK

FORMATS = FigureCanvasAgg.get_supported_filetypes().keys() - {"pgf"}  # that one runs LaTeX
_MARKABLE = ("png", "svg", "pdf", "ps", "eps")  # so that a later run may overwrite the file


def draw(report: dict[str, Any], file_format: str) -> bytes:
    figure = Figure(figsize=(11, 4), layout="constrained")
    speed, cost = figure.subplots(1, 2, width_ratios=(3, 2))
    machine = report["machine"]
    title = f"{report['model']}, {report['quant']}; {machine['cpu']}, {machine['isa']}, {machine['threads']} threads"
    figure.suptitle(title, parse_math=False)

    rows = report["results"]
    tasks = [row["task"] for row in rows if row["drafter"] == BASELINE]
    drafters = list(dict.fromkeys(row["drafter"] for row in rows if row["drafter"] != BASELINE)) or [BASELINE]
    width = 0.8 / len(drafters)
    for index, name in enumerate(drafters):
        places = [task - 0.4 + (index + 0.5) * width for task in range(len(tasks))]
        heights = [row["speed_up"] or 0 for row in rows if row["drafter"] == name]
        speed.bar_label(speed.bar(places, heights, width, label=name), fmt="%.2f", fontsize=7)
    speed.axhline(1, color="black", linewidth=0.8)
    speed.set_xticks(range(len(tasks)), tasks, fontsize=8, parse_math=False)
    speed.set_ylabel("speed-up over plain decoding")
    speed.margins(y=0.18)
    speed.legend(ncols=len(drafters), loc="upper left", frameon=False)

    sizes, seconds = zip(*report["step_seconds"].items(), strict=True)
    cost.plot(sizes, [value / seconds[0] for value in seconds], marker="o")
    cost.set_xscale("log")
    cost.set_xticks(sizes, map(str, sizes))
    cost.minorticks_off()
    cost.set_ylim(bottom=0)
    cost.set_xlabel(f"nodes in the tree, after {CONTEXT} tokens")
    cost.set_ylabel(f"cost of a step (1 = {seconds[0] * 1000:.1f} ms)")
    cost.grid(alpha=0.3)

    image = io.BytesIO()
    mark: dict[str, Any] = {"metadata": {"Creator": PLOT_MARK}} if file_format in _MARKABLE else {}
    figure.savefig(image, format=file_format, dpi=110, **mark)
    return image.getvalue()
