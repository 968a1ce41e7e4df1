"""What the trainer prints."""

from dataclasses import asdict
from typing import Any

from moedist.config import LOSSES, BalanceConfig
from moedist.recipe import Recipe
from moedist.train.settings.model import AnyModelSettings, HfModelSettings
from moedist.train.watching.metrics import Record


def _differences(config: Any, default: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in asdict(config).items() if value != getattr(default, name))


def describe_recipe(recipe: Recipe) -> str:
    """Give the name and the options that differ from its defaults, as in `nvfp4 (matmul=bf16)`."""
    options = _differences(recipe, Recipe.named(recipe.name))
    return f"{recipe.name} ({options})" if options else recipe.name


def describe_layers(model: AnyModelSettings, recipe: Recipe) -> str:
    """Name the recipe and the balancing. A transformers model's own line says whether it has its family's loss."""
    if methods := _differences(model.balance, BalanceConfig()):
        return f"recipe {describe_recipe(recipe)}, balancing with {methods}"
    return f"recipe {describe_recipe(recipe)}" + ("" if isinstance(model, HfModelSettings) else ", no balancing")


def describe_step(record: Record, steps: int) -> str:
    parts = [f"step {record['step']:>5}/{steps}", f"loss {record['loss']:.4f}", f"grad norm {record['grad_norm']:.3f}"]
    parts.append(f"worst load {max(record['worst_load']):.2f}")
    parts += [f"{name} {record[name]:.4f}" for name in LOSSES if name in record]
    if "dropped" in record:
        parts.append(f"dropped {record['dropped']:.1%}")
    parts.append(f"{record['tokens_per_second']:,.0f} tokens/s")
    if "validation_loss" in record and record["step"] < steps:
        parts.append(f"held out {record['validation_loss']:.4f}")
    return "  ".join(parts)


def _describe_load(load: list[list[int]]) -> str:
    """Summarize the balance, from how many tokens chose each expert [layers, E]."""
    busiest = ", ".join(f"{max(counts) * len(counts) / max(1, sum(counts)):.2f}" for counts in load)
    unused = sum(counts.count(0) for counts in load)
    return f"busiest over mean, by layer: {busiest}; {unused} of {len(load) * len(load[0])} unused"


def describe_end(record: Record, tokens_per_second: float, unit: str) -> str:
    """Format the summary that ends a run, from the last step's record."""
    sent = record["wire_bytes"]
    lines = {
        "validation loss": f"{record['validation_loss']:.4f} nats per {unit}",
        "tokens per second": f"{tokens_per_second:,.0f}",
        "expert load": _describe_load(record["expert_tokens"]),
        "on held-out text": _describe_load(record["validation_expert_tokens"]),
        "bytes on the wire": f"{sent:,} between ranks, {sent / record['tokens']:,.0f} per token",
    }
    if "quantization_error" in record:
        lines["quantization error"] = ", ".join(f"{error:.3f}" for error in record["quantization_error"])
    if "peak_memory_bytes" in record:
        lines["peak memory"] = f"{record['peak_memory_bytes'] / 2**30:.2f} GiB on the fullest GPU"
    return "\n".join(f"{name:19}{text}" for name, text in lines.items())
