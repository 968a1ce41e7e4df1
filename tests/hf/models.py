"""Tiny random models of transformers, which every rank can make alike. 2I ≠ H, so a wrong transpose shows."""

import pytest
import torch

from tests.sides import BEST_DEVICE

transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

H, I, E, VOCABULARY = 96, 32, 4, 64  # noqa: E741
SIZES = {"hidden_size": H, "intermediate_size": I, "vocab_size": VOCABULARY, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
TWO = {"num_hidden_layers": 2}
QWEN = TWO | {"num_experts": E, "moe_intermediate_size": I}
ROUTED = {"n_routed_experts": E, "moe_intermediate_size": I, "n_group": 2, "topk_group": 1}
DEEPSEEK = ROUTED | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
FAMILIES = {
    "mixtral": TWO | {"num_local_experts": E},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": I},
    "qwen3_moe": QWEN | {"head_dim": 16},
    "qwen3_next": QWEN | {
        "shared_expert_intermediate_size": I, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
    "olmoe": TWO | {"num_experts": E},
    "deepseek_v3": DEEPSEEK | {
        "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
    "glm4_moe": DEEPSEEK | {"head_dim": 16},
    "gpt_oss": TWO | {"num_local_experts": E, "head_dim": 16},
    "granitemoe": TWO | {"num_local_experts": E, "tie_word_embeddings": True},
    "nemotron_h": ROUTED | {
        "hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": I, "head_dim": 16, "n_groups": 1,
        "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 8,
    },
}  # fmt: skip
each_family = pytest.mark.parametrize("family", FAMILIES)


def tiny(family="mixtral", device=BEST_DEVICE, **settings):
    """With transformers' own loop over the experts."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager", attn_implementation="eager"
    )
    for name, value in model.state_dict().items():
        if name.endswith("bias") and ("experts" in name or "e_score" in name):
            value.normal_(std=0.1)
    return model.to(device)


def tokens(seed=0, rows=2, device=BEST_DEVICE):
    return torch.randint(2, VOCABULARY, (rows, 12), generator=torch.Generator().manual_seed(seed)).to(device)


def step(model, ids):
    """The logits and every gradient, of the parameters' own layout."""
    model.zero_grad()
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    inner = getattr(model, "module", model)
    return {"logits": output.logits.detach()} | {n: p.grad for n, p in inner.named_parameters() if p.grad is not None}


def experts_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}
