"""The picture of the GPU's results."""

from matplotlib.figure import Figure

from benchmarks import ratios
from benchmarks.store import Row

GROUPS = "^(whole steps|pooling|losses|softmax|segments|training steps):"
LONGEST_BAR = 4


def _label(row: Row) -> str:
    if not ratios.each(ratios.over_stock, [row]):
        return "not measured"
    return f"{ratios.over_stock(row):.2f}x {ratios.best_stock(row)}"


def figure(found: dict[str, Row]) -> Figure:
    shown = ratios.timed(ratios.matching(found, GROUPS))
    names = [row["name"] for row in shown]
    speeds, shares = (
        [sum(ratios.each(measure, [row])) for row in shown]
        for measure in (ratios.over_stock, ratios.of_copy)
    )
    picture = Figure(figsize=(12, 0.22 * len(shown) + 1), layout="constrained")
    speed, share = picture.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    colours = ["C0" if ratio >= 1 else "C3" for ratio in speeds]
    bars = speed.barh(names, [min(ratio, LONGEST_BAR) for ratio in speeds], color=colours)
    speed.bar_label(bars, list(map(_label, shown)), padding=2, fontsize=8)
    speed.axvline(1, color="grey", linewidth=0.8, zorder=0)
    speed.set(
        xlim=(0, LONGEST_BAR + 1.7),
        ylim=(len(shown) - 0.4, -0.6),
        xlabel=f"Speed over the best stock JAX spelling (bars end at {LONGEST_BAR}x)",
    )
    speed.tick_params("y", labelsize=8)
    share.barh(names, [100 * fraction for fraction in shares], color="C2")
    share.set(xlabel="% of copy, where defined")
    picture.suptitle(
        f"Forward plus backward: {', '.join(sorted({row['device'] for row in shown}))}"
    )
    return picture
