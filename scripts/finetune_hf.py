"""Fine-tune a transformers MoE on a text with its experts quantized, and export it. Under torchrun they are sharded.

With --rank the experts stay frozen in 4 bits, and only LoRA adapters are trained and saved, in PEFT's format.
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import moedist
from harness.prose import prose
from moedist.hf.adapters.saving import check_folder
from moedist.hf.export.formats import EXPORT_FORMATS
from moedist.hf.export.plan import plan_export
from moedist.quant.formats import NVFP4
from moedist.recipe import NAMES, RECIPES
from moedist.train.ranks import join, leave
from moedist.train.settings import ParallelSettings


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--output", type=Path, required=True, help="the folder of the checkpoint")
    parser.add_argument("--format", choices=[*EXPORT_FORMATS, "plain"], help="by default compressed-tensors")
    parser.add_argument("--rank", type=int, help="train adapters of this rank, and nothing else")
    parser.add_argument("--calibrate", type=int, default=0, metavar="N", help="W4A4, with scales from the last N steps")
    parser.add_argument("--recipe", choices=NAMES, help="by default nvfp4, or with --rank nvfp4_w4a8")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--lr", type=float, help="by default 2e-5, or with --rank 5e-4")
    parser.add_argument("--optimizer", choices=["adamw", "adafactor"], default="adamw", help="the latter is smaller")
    args = parser.parse_args()
    if args.output.is_file():
        parser.error(f"--output {args.output} is a file; it must be a folder, or not exist yet")
    if args.rank is not None:
        if args.rank < 1:
            parser.error(f"--rank {args.rank} must be at least 1")
        if args.format or args.calibrate:
            parser.error("--rank saves only adapters; leave out --format and --calibrate")
        args.recipe, args.lr = args.recipe or "nvfp4_w4a8", 5e-4 if args.lr is None else args.lr
        return args
    args.recipe, args.lr = args.recipe or "nvfp4", 2e-5 if args.lr is None else args.lr
    args.format = args.format or "compressed-tensors"
    weights = RECIPES[args.recipe].weights
    formats = [*(name for name, format in EXPORT_FORMATS.items() if weights in format.layouts), "plain"]
    if args.format not in formats:
        parser.error(f"--format {args.format} cannot hold --recipe {args.recipe}; use {' or '.join(formats)}")
    if not 0 <= args.calibrate <= max(args.steps, 0):
        parser.error(f"--calibrate {args.calibrate} must be between 0 and --steps")
    if args.calibrate and (args.format == "plain" or weights != NVFP4):
        parser.error("--calibrate gives input scales to an NVFP4 export; leave it out for this --format and --recipe")
    return args


def main() -> None:
    args, ranks = arguments(), join(ParallelSettings(shard_experts=True, device="auto", timeout_seconds=1800))
    torch.manual_seed(0)
    size = args.batch * ranks.count
    rows = prose(args.model, args.text, args.length, 2 * size)
    held_out, rows = rows[torch.randperm(len(rows))].to(ranks.device).tensor_split([size])

    mesh = init_device_mesh(ranks.device.type, (ranks.count,)) if ranks.count > 1 else None
    adapting, format = args.rank is not None, None if args.format == "plain" else args.format
    dtype = "auto" if adapting and ranks.device.type == "cuda" else torch.float32  # adapters are float32 in any case
    model = moedist.hf.from_pretrained(
        args.model, args.recipe, mesh=mesh, device=ranks.device, dtype=dtype, frozen=adapting
    )
    if adapting:
        check_folder(args.output)
        moedist.add_adapters(model, args.rank).gradient_checkpointing_enable()
    else:
        plan_export(model, format)  # what it refuses should not wait for the training
    wrapped = DistributedDataParallel(model) if mesh and not adapting else model  # sharded adapters reduce themselves
    kind = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor}[args.optimizer]
    optimizer = kind([each for each in model.parameters() if each.requires_grad], args.lr)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        own = batch.chunk(ranks.count)[ranks.rank]
        with torch.autocast(ranks.device.type, torch.bfloat16, enabled=ranks.device.type == "cuda"):
            return wrapped(own, labels=own, use_cache=False).loss

    @torch.no_grad()
    def evaluate() -> None:
        model.eval()
        ranks.say(f"held-out loss {ranks.total(loss_of(held_out)) / ranks.count:.4f}")
        model.train()

    def train(steps: range) -> None:
        for step in steps:
            loss = loss_of(rows[torch.arange(step * size, (step + 1) * size) % len(rows)])
            loss.backward()
            moedist.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ranks.say(f"step {step + 1} loss {ranks.total(loss) / ranks.count:.4f}")

    evaluate()
    train(range(args.steps - args.calibrate))
    with moedist.hf.calibrate(model) as calibration:
        train(range(args.steps - args.calibrate, args.steps))
    evaluate()

    if adapting:
        moedist.hf.save_adapters(model, args.output)
    else:
        moedist.hf.save_pretrained(model, args.output, format, calibration=calibration if args.calibrate else None)
    if ranks.rank == 0:
        transformers.AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output)
    ranks.say(f"saved to {args.output}")
    leave()


if __name__ == "__main__":
    main()
