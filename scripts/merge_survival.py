"""How much of an update survives a merge into a frozen matrix, for each way of rounding it. It needs no GPU."""

import torch

from moedist.model.merge_report import Survival, survival_sums
from moedist.quant.formats import E4M3, NVFP4
from moedist.quant.formats.floats import decode_e2m1, decode_e4m3, encode_e2m1
from moedist.w4a16.coded import Coded
from moedist.w4a16.rerounding import rerounded

ROWS, COLUMNS, RANK = 1536, 2048, 16  # Qwen3-30B-A3B's gate_up_proj
SIZES = (0.01, 0.03, 0.1, 0.3)


def with_old_scales(old: Coded, target: torch.Tensor) -> torch.Tensor:
    steps = (decode_e4m3(old.scales) * old.decode).repeat_interleave(NVFP4.block, 1)
    return decode_e2m1(encode_e2m1(target / steps)) * steps


ROUNDINGS = {
    "NVFP4, as a merge rounds": lambda old, target: rerounded(old, target, NVFP4).values(),
    "NVFP4, all scales kept": with_old_scales,
    "NVFP4, all scales new": lambda _, target: Coded.of(target, NVFP4).values(),
    "FP8, as a merged export rounds": lambda _, target: Coded.staggered(target).values(),
    "FP8, one scale for the matrix": lambda _, target: Coded.of(target, E4M3).values(),
    "bf16": lambda _, target: target.bfloat16().float(),
}


def main() -> None:
    torch.manual_seed(0)
    old = Coded.of(torch.randn(ROWS, COLUMNS), NVFP4)
    base, direction = old.values(), torch.randn(ROWS, RANK) @ torch.randn(RANK, COLUMNS)
    updates = [direction * (size * base.norm() / direction.norm()) for size in SIZES]
    print("| Gain / noise, for an update of |", " | ".join(f"{size:.0%}" for size in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, rounding in ROUNDINGS.items():
        found = [Survival(*survival_sums(base, each, rounding(old, base + each)).tolist()) for each in updates]
        print(f"| {name} |", " | ".join(f"{each.gain:.2f} / {each.noise:.2f}" for each in found), "|")


if __name__ == "__main__":
    main()
