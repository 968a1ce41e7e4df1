"""A tiny random model of each family in transformers' experts registry, made by shrinking its default config."""

import dataclasses
import importlib
import re
from pathlib import Path
from typing import Any

import torch
import transformers

HIDDEN, WIDTH, EXPERTS, LAYERS, VOCABULARY = 128, 32, 4, 4, 64  # 2 × WIDTH ≠ HIDDEN, so a wrong transpose shows

# A field of any config takes the value of the first pattern that matches its whole name.
SIZES = {
    r"(text_|out_|thinker_|moe_|projector_)?hidden_sizes?|d_model": HIDDEN,
    r"output_(proj_)?dims?|adapter_(in_dim|out_dim|input_size)|projection_hidden_dim": HIDDEN,
    r".*intermediate_size|.*ffn_(hidden_size|dim)|mlp_dim|share_expert_dim": WIDTH,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": EXPERTS,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|o_groups|first_k_dense_replace|depth|encoder_layers": 1,
    r"num_(hidden_)?layers": LAYERS,
    r"(swa_|encoder_|linear_|index_)?(num|n)?_?(attention_|key_value_|key_|value_)?heads": 2,
    r"(unpadded_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base|position_embedding_size": VOCABULARY,
    r".*lora_rank|.*_chunk_size|chunk_size|.*_state(_size)?": 16,
    r"pad_token_id": 0,
}
# What a family needs beyond that. A dict under the name of a sub-config holds that one's settings.
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SMALL_VISION = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "position_embedding_size": 16}
SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
SETTINGS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"layer_group_size": 2},
    "deepseek_ocr2": {"text_config": SPARSE},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision", **SMALL_VISION}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"text_config": {"layer_types": ["indexed_attention"] * LAYERS}, "vision_config": SPARSE},
    "ernie4_5_vl_moe": {"text_config": {
        "moe_intermediate_size": [WIDTH, 3 * WIDTH], "num_attention_heads": 1, "num_key_value_heads": 1,
    }},
    "gemma4": {"text_config": {"enable_moe_block": True}},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling": {"vision_config": {"patch_size": 2, "temporal_patch_size": 2}},
    "inkling2_loop": {"text_config": {
        "n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3,
    }},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {"text_config": {
        "indexer_kv_heads": 1, "indexer_n_heads": 2, "indexer_head_dim": 256, "indexer_budget": 8,
        "indexer_compress_ratio": 2, "ple_layer_ids": [1], "split_ngram_parts": 2, "eos_token_id": 1,
    }},
    "step3p7": {"text_config": SPARSE | {"sliding_window": 8}},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip


def families() -> list[str]:
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    marked = re.compile(r"^@use_experts_implementation", re.MULTILINE)
    return sorted({path.parent.name for path in files if marked.search(path.read_text(encoding="utf-8"))})


def model_class(family: str) -> Any:
    """The class that the family's checkpoints name, which is the one with the most in it."""
    names = importlib.import_module(f"transformers.models.{family}.modeling_{family}").__all__
    heads = ("ThinkerForConditionalGeneration", "ForConditionalGeneration", "ForCausalLM", "ForBlockDiffusion", "For")
    return getattr(
        transformers, next(min(some, key=len) for head in heads if (some := [n for n in names if head in n]))
    )


def _shrunk(default: Any, own: dict[str, Any]) -> dict[str, Any]:
    """The arguments that give a small config of the same kind as `default`."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(default):
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, field.name)), None)
        if size is not None:
            settings[field.name] = [size] * len(field.default) if isinstance(field.default, list | tuple) else size
    own = dict(own)
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = {"model_type": part.model_type} | _shrunk(part, own.pop(name, {}))
    return settings | own


def tiny_model(family: str) -> Any:
    """A model with transformers' own loop over the experts, and no parameter that is left constant or undrawn."""
    torch.manual_seed(0)
    kind = model_class(family)
    config = kind.config_class(**_shrunk(kind.config_class(), SETTINGS.get(family, {})))
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > 10**8:
            raise RuntimeError(f"{family} still has {count} parameters; add its sizes to SIZES or SETTINGS")
    model = kind(config)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.eval()
