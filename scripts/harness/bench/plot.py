"""The README's plot, from the benchmark's report."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LABELS = {
    "transformers": "transformers",
    "liger": "Liger",
    "sonicmoe": "SonicMoE",
    "bf16": "moedist bf16",
    "nvfp4": "moedist nvfp4",
    "nvfp4-reuse": "moedist nvfp4, weights reused",
}


def plot(report: dict[str, Any], path: Path) -> None:
    cases = report["cases"]
    names = [name for name in LABELS if name in cases[0]["layers"]]
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / max(1, len(names))
    for number, name in enumerate(names):
        places = [place + (number - (len(names) - 1) / 2) * width for place in range(len(cases))]
        bars = axes.bar(places, [case["layers"][name]["speedup"] for case in cases], width, label=LABELS[name])
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(
        range(len(cases)),
        [f"{case['shape']}\n{case['tokens']} tokens, {case['routing']}" for case in cases],
        fontsize=7,
    )
    axes.set_ylabel("speed over torch.compile\n+ grouped_mm in bf16")
    axes.set_title(f"Forward and backward. {report['hardware']}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=8)
    figure.savefig(path, dpi=130)
