"""What check_torchtitan.py compares. Each check says whether it has passed, and what it has measured."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing import ProcessRaisedException
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import apply_overrides
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models import deepseek_v3, gpt_oss
from torchtitan.models.common.activation import SiTUGLU
from torchtitan.models.common.moe.token_dispatcher import TorchAOTokenDispatcher

from harness.titan.runs import LENGTH, REMAT, Case, Result, train

# The largest relative errors. In bf16 the two round differently, so a token may choose another expert.
LIMITS = {
    "float32": {"loss": 1e-5, "norm": 1e-4, "aux loss": 1e-5, "gradient": 1e-4, "bias": 0},
    "bfloat16": {"loss": 2e-3, "norm": 1e-2, "aux loss": 1e-2, "gradient": 3e-2},
}


def error(got: Any, wanted: Any) -> float:
    got, wanted = (torch.as_tensor(each, dtype=torch.float64) for each in (got, wanted))
    return float(((got - wanted).norm() / wanted.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def errors(got: Result, wanted: Result) -> dict[str, float]:
    """The largest relative error of each kind, over steps, tensors and ranks."""
    pairs: dict[str, Any] = {name: zip(got.metrics[name], row, strict=True) for name, row in wanted.metrics.items()}
    pairs["gradient"] = [(got.gradients[name], value) for name, value in wanted.gradients.items()]
    pairs["bias"] = [(got.biases[name], value) for name, value in wanted.biases.items()]
    found = {name: [error(*pair) for pair in each] for name, each in pairs.items()}
    return {name: max(values) for name, values in found.items() if values}


Verdict = tuple[bool, str]


def matches(case: Case) -> Verdict:
    """With `bf16`, a run is that of torchtitan's own experts."""
    own, ours = train(case.ranks, case.config(), case.config(recipe="bf16"))
    found, limits = errors(ours, own), LIMITS[case.dtype]
    close = all(value <= limits.get(name, torch.inf) for name, value in found.items())
    ran = len(ours.metrics["loss"]) == case.steps and not own.bytes_sent and bool(ours.bytes_sent) == (case.ep > 1)
    balanced = "aux loss" in found and all(bias.any() for bias in ours.biases.values())
    text = ", ".join(f"{name} {value:.0e}" for name, value in found.items())
    return close and ran and balanced and ours.names == own.names, text


def learns(case: Case) -> Verdict:
    """With `nvfp4` the loss falls as it does with `bf16`, and the rows that carry tokens have 4.5 bits a value."""
    wide, narrow = train(case.ranks, case.config(recipe="bf16"), case.config(recipe="nvfp4"))
    (first, *_, last), wanted = narrow.metrics["loss"], wide.metrics["loss"][-1]
    share = narrow.bytes_sent / wide.bytes_sent  # results return in 16 bits: (4.5 + 16) / 32, and more for the routing
    text = f"loss {first:.3f} to {last:.3f}, and to {wanted:.3f} with bf16; {share:.3f} of its bytes"
    return last < first - 1 and abs(last - wanted) < 0.1 * (first - wanted) and 0.6 < share < 0.72, text


def saves_the_exchange(case: Case) -> Verdict:
    """The default activation checkpointing sends nothing twice, and the full one repeats the forward exactly."""
    configs = [replace(case, remat=remat).config(recipe="nvfp4", exchange={"chunks": 2}) for remat in REMAT]
    runs = train(case.ranks, *configs)
    default, full, none = (run.bytes_sent for run in runs)
    same = not any(value for run in runs[:2] for value in errors(run, runs[2]).values())
    return same and default == none < full, f"{default} bytes, {full} with full and {none} without checkpointing"


def resumes(case: Case) -> Verdict:
    """Either kind of experts goes on from the other's checkpoint, with its optimizer's state and its biases."""
    found = []
    for number, options in enumerate([({"recipe": "bf16"}, {}), ({}, {"recipe": "bf16"})]):
        saving, loading = (case.config(**each) for each in options)
        saving.dump_folder = loading.dump_folder = f"resumed-{number}"
        saving.checkpointer = replace(saving.checkpointer, load_only=False, interval=2)
        loading.checkpointer = CheckpointManager.Config(load_step=2, load_only=True)
        whole, resumed = train(case.ranks, saving, loading)
        found += [error(resumed.metrics[name], whole.metrics[name][2:]) for name in ("loss", "norm")]
    return max(found) < LIMITS[case.dtype]["norm"], f"loss and norm {max(found):.0e}"


def refuses(case: Case) -> Verdict:
    """What moedist would not compute as torchtitan does is a ValueError that names it."""

    def changed(**parts: Any) -> Any:
        config = case.config(recipe="nvfp4")
        for name, part in parts.items():
            setattr(config.model.first_moe.routed_experts, name, part)
        return config

    def with_model(family: Any) -> Any:
        config = case.config(recipe="nvfp4")
        config.model = family.build_model_config("debugmodel", seq_len=LENGTH, parallelism=ParallelismConfig())
        return config

    configs = {
        "routed_experts.w13": with_model(gpt_oss),
        "routed_experts.activation_fn": changed(activation_fn=SiTUGLU.Config()),
        "routed_experts.output_postprocess": changed(output_postprocess=case.config().model.norm),
        "routed_experts.token_dispatcher": changed(
            token_dispatcher=TorchAOTokenDispatcher.Config(num_experts=8, top_k=3, pad_multiple=16)
        ),
        "recipe='fp3'": case.config(recipe="fp3"),
        "chunks=9": case.config(exchange={"chunks": 9}),
    }
    missed: list[str] = []
    for name, config in configs.items():
        with noting_unless_refused(name, missed):
            apply_overrides(config.override, config)
    with noting_unless_refused("the trainer's ParallelismConfig", missed):
        train(case.ranks, replace(with_model(deepseek_v3), checkpointer=None))
    return not missed, f"{len(configs) + 1 - len(missed)} refused" + "".join(f", but not {name}" for name in missed)


@contextlib.contextmanager
def noting_unless_refused(words: str, missed: list[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, ProcessRaisedException) as refusal:
        if words not in str(refusal):
            raise
    else:
        missed.append(words)


CHECKS: list[tuple[Callable[[Case], Verdict], Case]] = [
    (matches, Case("deepseek", ep=2)),
    (matches, Case("deepseek", ep=2, dtype="bfloat16")),
    (matches, Case("qwen3", ep=2, dtype="bfloat16")),
    (matches, Case("deepseek", padded=True, micro_batches=2)),
    (matches, Case("deepseek", ep=2, tp=2, sp=False, remat="full", padded=True)),
    (matches, Case("deepseek-mtp", ep=2, remat="none", padded=True)),
    (matches, Case("qwen3", 4, ep=2, dtype="bfloat16")),
    (matches, Case("deepseek", 4, ep=4, dtype="bfloat16")),
    (matches, Case("deepseek", 4, ep=2, replicas=2, remat="full", micro_batches=2)),
    (matches, Case("deepseek", 4, ep=4, tp=2, remat="none", typechecked=True)),
    (matches, Case("qwen3", 4, ep=2, cp=2)),
    (matches, Case("deepseek", 4, ep=2, pp=2)),
    (learns, Case("deepseek", ep=2, dtype="bfloat16", steps=10)),
    (learns, Case("qwen3", 4, ep=4, dtype="bfloat16", steps=10)),
    (saves_the_exchange, Case("deepseek", ep=2, dtype="bfloat16", steps=2)),
    (resumes, Case("deepseek", ep=2, steps=4)),
    (refuses, Case("deepseek", ep=2)),
]


def verdicts(only: list[str]) -> Iterator[bool]:
    """Run and report the checks whose titles hold any of these texts."""
    for check, case in CHECKS:
        title = f"{case} {check.__name__}"
        if any(text in title for text in only):
            try:
                passed, text = check(case)
            except ProcessRaisedException as failure:
                passed, text = False, str(failure)
            print(f"{'ok' if passed else 'FAILED'}: {title}: {text}", flush=True)
            yield passed
