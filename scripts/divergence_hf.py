"""How far each recipe moves a pretrained model's predictions: the mean KL divergence from the unquantized model."""

import argparse
from pathlib import Path

import torch
import transformers
from torch import Tensor

import moedist
from harness.prose import prose

RECIPES = {name: moedist.Recipe.named(name) for name in ("bf16", "nvfp4_nvidia", "mxfp4")}
RECIPES |= {"nvfp4": moedist.Recipe(matmul="bf16"), "nvfp4-fp8mm": moedist.Recipe(matmul="fp8")}
RECIPES |= {name: moedist.Recipe(name=name, matmul="fp8") for name in ("fp8", "nvfp4_w4a8", "mxfp4_w4a8")}
RECIPES |= {
    f"{name}-4over6": moedist.Recipe(name=name, matmul="fp8", four_over_six=True) for name in ("nvfp4", "nvfp4_w4a8")
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's language reference")
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["nvfp4", "nvfp4-fp8mm"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    rows = prose(args.model, args.text, args.length, args.sequences)[: args.sequences].to(args.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, device_map=args.device)

    def predictions() -> Tensor:
        return model(rows, use_cache=False).logits[:, :-1].log_softmax(-1)

    def loss(predicted: Tensor) -> float:
        return -predicted.gather(-1, rows[:, 1:, None]).mean().item()

    want = predictions()
    print(f"{'float32':19}loss {loss(want):.4f}", flush=True)
    for name in args.recipes:
        moedist.hf.convert(model, RECIPES[name])
        got = predictions()
        print(f"{name:19}loss {loss(got):.4f}  KL {(want.exp() * (want - got)).sum(-1).mean():.4f}", flush=True)


if __name__ == "__main__":
    main()
