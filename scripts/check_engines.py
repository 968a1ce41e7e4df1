"""Export tiny models, load them with vLLM's and SGLang's own loaders on a CPU, and compare what those then hold.

Each engine needs an environment of its own. None of its kernels runs.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file

import moedist
from harness.engines.comparing import differences
from moedist.hf.export.plan import MXFP4_IN_SGLANG, Calibration

SIZES: dict[str, float] = {"hidden_size": 256, "intermediate_size": 128, "vocab_size": 128, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 3, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 64},
    "qwen3_next": {
        "num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4, "full_attention_interval": 2,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
    "mixtral": {"num_local_experts": 4, "head_dim": 64},
    "deepseek_v3": {
        "n_routed_experts": 4, "moe_intermediate_size": 128, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1,
        "q_lora_rank": 64, "num_nextn_predict_layers": 0,
    },
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 64},
}  # fmt: skip


class Case(NamedTuple):
    """One export.

    last: the recipe of the last layer, if it has another.
    mode: what the names of the engine's methods must say of the activations.
    """

    format: str | None
    recipe: str
    calibrated: bool = False
    last: str | None = None
    mode: str = ""


CASES = {
    "plain": Case(None, "bf16"),
    "modelopt-w4a16": Case("modelopt", "nvfp4", mode="a16"),
    "modelopt-w4a4": Case("modelopt", "nvfp4", calibrated=True, last="bf16"),
    "modelopt-per-token": Case("modelopt", "nvfp4", calibrated=True, mode="per-token"),
    "compressed-w4a16": Case("compressed-tensors", "nvfp4", last="bf16", mode="a16"),
    "compressed-w4a4": Case("compressed-tensors", "nvfp4", calibrated=True),
    "compressed-mxfp4": Case("compressed-tensors", "mxfp4"),
    "compressed-fp8": Case("compressed-tensors", "fp8"),
    "compressed-mixed": Case("compressed-tensors", "nvfp4", calibrated=True, last="fp8"),
}
CASES_OF_GPT_OSS = {"plain": CASES["plain"], "gpt-oss": Case("gpt-oss", "mxfp4")}
# The engine's own limits, of which the export warns.
KNOWN = {("sglang", family, "compressed-mxfp4") for family in FAMILIES if family not in MXFP4_IN_SGLANG}


def export(family: str, case: Case, folder: Path) -> Calibration | None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    moedist.hf.convert(model, case.recipe)
    moedist.set_recipe(model.model.layers[-1], case.last or case.recipe)
    with moedist.hf.calibrate(model) as calibration, torch.no_grad():
        model(torch.randint(config.vocab_size, (2, 16)))
    used = calibration if case.calibrated else None
    moedist.hf.save_pretrained(model, folder, case.format, calibration=used)
    return used


def verdict(engine: str, folder: Path, case: Case, calibration: Calibration | None) -> tuple[bool, str]:
    """Return whether the engine holds the right values, and the methods that it chose or else what is wrong."""
    reports = [json.loads((each / f"{engine}.json").read_text()) for each in (folder, folder.with_name("plain"))]
    if errors := [report["error"][-1] for report in reports if "error" in report]:
        return False, errors[0]
    model = moedist.hf.from_pretrained(folder / "model", dtype=torch.float32)
    held, unquantized = (load_file(each / f"{engine}.safetensors") for each in (folder, folder.with_name("plain")))
    methods, wrong = reports[0]["methods"], list(differences(held, unquantized, model, calibration))
    for method in methods if "nvfp4" in case.recipe else ():
        if any((mode in method.lower()) != (mode == case.mode) for mode in ("a16", "per-token")):
            wrong.append(f"{method} treats the activations otherwise than the label says")
    return not wrong, "; ".join(wrong[:2] or methods)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON", help="the interpreter of an environment with vLLM")
    parser.add_argument("--sglang", metavar="PYTHON", help="the interpreter of an environment with SGLang")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--output", type=Path, required=True, help="a folder for the exports and the engines' logs")
    args = parser.parse_args()
    if not (engines := {name: python for name in ("vllm", "sglang") if (python := getattr(args, name))}):
        parser.error("give --vllm, --sglang or both")
    transformers.logging.disable_progress_bar()
    cases = {
        args.output / family / name: case
        for family in args.families
        for name, case in (CASES_OF_GPT_OSS if family == "gpt_oss" else CASES).items()
    }
    calibrations = {folder: export(folder.parent.name, case, folder / "model") for folder, case in cases.items()}
    variables, passed = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "HF_HUB_OFFLINE": "1"}, True
    for engine, python in engines.items():
        with (log := args.output / f"{engine}.log").open("w") as file:
            command = [python, "-m", f"harness.engines.in_{engine}", *cases]
            if subprocess.run(command, env=variables, stdout=file, stderr=file).returncode:
                sys.exit(f"{engine} did not start; see {log}")
        for folder, case in cases.items():
            right, text = verdict(engine, folder, case, calibrations[folder])
            key = engine, folder.parent.name, folder.name
            print("{:7}{:12}{:19}{:7}{}".format(*key, "ok" if right else "known" if key in KNOWN else "FAILED", text))
            passed &= right or key in KNOWN
    sys.exit(int(not passed))


if __name__ == "__main__":
    main()
