"""Draws the README's picture: both ratios of a dozen rows, ties among them."""

import json
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.report import cells, headlines, ratios, stored

_BAR_HEIGHT, _COLOURS = 0.38, ("#1f6fb4", "#f0a03c")


class Bar(NamedTuple):
    length: float  # 0 if there is no fair ratio
    text: str


def bars() -> dict[str, list[Bar]]:
    """Returns each pictured row's label, with a bar for each of the two ratios."""
    gpu, found = stored.gpu_rows(), {}
    for headline in headlines.PICTURED:
        row = headline.row(gpu)
        library, best = (
            Bar(sum(ratios.fair(measure, [row])), headlines.ratio(measure, row))
            for measure in cells.BOTH_RATIOS.values()
        )
        library = library._replace(text=f"{library.text}  {headline.library.strip('`')}")
        found[headline.label.replace("`", "") + cells.marks(row)] = [library, best]
    return found


def description() -> str:
    """Returns all that the picture shows. The file keeps it, so a test can tell if it is stale."""
    return json.dumps({label: [bar.text for bar in pair] for label, pair in bars().items()})


def figure() -> Figure:
    shown = bars()
    picture = Figure(figsize=(9, 0.44 * len(shown) + 1.2), layout="constrained")
    axes = picture.subplots()
    for i, (title, series) in enumerate(zip(cells.BOTH_RATIOS, zip(*shown.values()))):
        places = [place + (i - 0.5) * _BAR_HEIGHT for place in range(len(shown))]
        lengths = [bar.length for bar in series]
        axes.barh(places, lengths, _BAR_HEIGHT, color=_COLOURS[i], label=title)
        for place, bar in zip(places, series):
            colour = "black" if bar.length else "dimgrey"
            axes.text(max(bar.length, 1) + 0.06, place, bar.text, va="center", size=9, color=colour)
    longest = max(1, *[bar.length for pair in shown.values() for bar in pair])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(shown)), list(shown))
    axes.set(xlim=(0, 1.2 * longest), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel(cells.legend(" ".join(shown)), size=9, color="dimgrey", loc="right")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params("y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    picture.suptitle("Speed of jaxgpuops on an H100, forward plus backward")
    return picture
