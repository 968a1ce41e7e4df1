"""Draw the losses and expert loads of runs, and print their validation losses. The first run is the reference."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moedist.train.watching.compare import Curve, Variant, across_seeds, loss_table, read_variants

LABEL_WIDTH = 100  # characters


def _band(axes: Any, curves: dict[int, Curve], **style: Any) -> None:
    """Plot the mean over the seeds, in a band that shows their range."""
    if points := across_seeds(curves):
        steps = np.array(list(points))
        mean, low, high = (np.array([pick(values) for values in points.values()]) for pick in (np.mean, min, max))
        axes.plot(steps, mean, linewidth=1.2, **style)
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _ranked_loads(by_step: Curve) -> Curve:
    """At the last step, the load of the busiest expert, the second busiest and so on, as means over the layers."""
    counts = np.sort(by_step[max(by_step)], 1)[:, ::-1]
    return dict(enumerate((counts / counts.mean(1, keepdims=True)).mean(0), 1))


def _leave_out_the_start(axes: Any) -> None:
    """Scale to what follows the first twentieth of each curve, which would dwarf the rest."""
    values = np.concatenate([line.get_ydata()[line.get_xdata() > line.get_xdata()[-1] / 20] for line in axes.lines])
    if margin := np.ptp(values) / 15:
        axes.set_ylim(values.min() - margin, values.max() + margin)


def draw(variants: Sequence[Variant], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("plots need matplotlib; install moedist with the extra 'plot'") from None
    figure = Figure(figsize=(9, 6), layout="constrained")
    (loss, gap), (worst, ranked) = figure.subplots(2, 2)
    for number, variant in enumerate(variants):
        color = f"C{number}"
        _band(loss, variant.curves("loss"), color=color, label=textwrap.fill(variant.label, LABEL_WIDTH))
        _band(loss, variant.curves("validation_loss"), color=color, linestyle="", marker=".")
        _band(gap, variant.gaps(variants[0]), color=color, marker=".")
        loads = variant.curves("worst_load").items()
        _band(worst, {seed: {step: max(each) for step, each in curve.items()} for seed, curve in loads}, color=color)
        _band(
            ranked, {seed: _ranked_loads(each) for seed, each in variant.curves("expert_tokens").items()}, color=color
        )
    loss.set(title="Loss; dots are held-out text", xlabel="step", ylabel="nats per token")
    _leave_out_the_start(loss)
    _leave_out_the_start(worst)
    gap.set(title=f"Validation loss over {variants[0].label}", xlabel="step", ylabel="%")
    worst.set(title="Busiest expert of any layer", xlabel="step", ylabel="load over the mean")
    ranked.set(title="Loads at the end", xlabel="experts, busiest first", ylabel="load over the mean")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    columns = max(1, min(len(variants), LABEL_WIDTH // max(len(variant.label) + 4 for variant in variants)))
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m moedist.train.plot", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="runs' directories, or ones above them")
    parser.add_argument("-o", "--output", type=Path, default=Path("curves.png"), help="default: %(default)s")
    args = parser.parse_args(arguments)
    try:
        variants = read_variants(args.runs)
        print(loss_table(variants))
        draw(variants, args.output)
    except (ValueError, OSError) as error:
        sys.exit(f"moedist.train.plot: {error}")
    print(f"\nwrote {args.output}")


if __name__ == "__main__":
    main()
