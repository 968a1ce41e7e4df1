"""Each family's router and whole block, against transformers' own, and `MoE.from_block`."""

import copy
import importlib

import pytest
import torch

from moedist import BalanceConfig, MoE, MoEConfig, RouterConfig
from moedist.router import Routing
from tests.sides import error, same_bytes

pytest.importorskip("transformers")

H, I, E, K = 32, 16, 16, 6  # noqa: E741
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
GROUPED = {"num_groups": 4, "group_topk": 2, "scaling_factor": 2.5}
V3 = GROUPED | {"score_function": "sigmoid", "expert_bias": True, "group_score_width": 2, "normalize": True}
SHARED = {"shared_intermediate_size": 2 * I}
UNIT, RAW, GATED = {"norm_topk_prob": True}, {"norm_topk_prob": False}, {"shared_expert_gate": True}
PRE = {"use_pre_softmax": True}
PRE_RAW, PRE_UNIT = PRE | {"normalize": False}, PRE | {"normalize": True}
# A family's folder and block, the settings of its config, and those of our router and of our layer.
BLOCKS = {
    "mixtral": ("mixtral", "MixtralSparseMoeBlock", {}, {}, {}),
    "geglu": ("mixtral", "MixtralSparseMoeBlock", {"hidden_act": "gelu"}, {}, {"activation": "geglu"}),
    "tanh": ("mixtral", "MixtralSparseMoeBlock", {"hidden_act": "gelu_pytorch_tanh"}, {}, {"activation": "geglu_tanh"}),
    "qwen2": ("qwen2_moe", "Qwen2MoeSparseMoeBlock", RAW, PRE_RAW, SHARED | GATED),
    "qwen3": ("qwen3_moe", "Qwen3MoeSparseMoeBlock", UNIT, PRE_UNIT, {}),
    "qwen3_next": ("qwen3_next", "Qwen3NextSparseMoeBlock", UNIT, PRE_UNIT, SHARED | GATED),
    "olmoe": ("olmoe", "OlmoeSparseMoeBlock", RAW, PRE_RAW, {}),
    "deepseek_v2": (
        "deepseek_v2", "DeepseekV2Moe", GROUPS | {"topk_method": "group_limited_greedy"},
        PRE | GROUPED | {"group_score_width": 1}, SHARED,
    ),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3MoE", GROUPS | UNIT, V3, SHARED),
    "glm4": ("glm4_moe", "Glm4MoeMoE", GROUPS | UNIT, V3, SHARED),
    "glm4_unnormalized": ("glm4_moe", "Glm4MoeMoE", GROUPS | RAW, V3 | {"normalize": False}, SHARED),
    "gpt_oss": ("gpt_oss", "GptOssMLP", {}, {"gate_bias": True}, {"activation": "gpt_oss", "mlp_bias": True}),
    "granite": ("granitemoe", "GraniteMoeMoE", {}, {}, {}),
    "nemotron_h": ("nemotron_h", "NemotronHMoE", GROUPS | UNIT, V3, SHARED | {"activation": "relu2"}),
}  # fmt: skip


def their_block(folder, name, settings):
    config = importlib.import_module("transformers").AutoConfig.for_model(folder)
    sizes = {"hidden_size": H, "intermediate_size": I, "moe_intermediate_size": I, "num_experts_per_tok": K}
    sizes |= dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), E)
    sizes |= dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 2 * I)
    config.update(sizes | settings)
    config._experts_implementation = "eager"
    block = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)(config)
    for key, value in block.state_dict().items():  # wide enough to reach gpt-oss's clamps
        value.normal_(std=0.8 if key.startswith("experts") else 0.2)
    return block


def in_our_layout(tensors, folder):
    """gpt-oss's matrices are transposed, and its gate and up columns alternate."""
    for name, value in tensors.items():
        if folder == "gpt_oss" and "gate_up" in name:
            value = torch.cat([value[..., ::2], value[..., 1::2]], -1)
        value = value.mT if folder == "gpt_oss" and name.endswith("_proj") else value
        yield name.replace("router.", "gate.").replace("shared_expert.", "shared_experts."), value


@pytest.mark.parametrize("family", BLOCKS)
def test_routing_output_and_gradients(family, device):
    folder, name, settings, router, options = BLOCKS[family]
    block = their_block(folder, name, settings)
    layer = MoE.from_block(block).to(device)
    assert layer.config == MoEConfig(H, I, E, K, recipe="bf16", router=RouterConfig(**router), **options)
    x, dy = torch.randn(2, 9, H, requires_grad=True), torch.randn(2, 9, H)

    given = (block.router if hasattr(block, "router") else block.gate)(x.flatten(0, 1))
    index, weights = given[:0:-1] if given[0].is_floating_point() else given[:2]  # Granite's order varies by version
    got, want = layer.gate(x.to(device)), Routing.from_indices(index, weights, E)
    assert same_bytes(got.bitmap, want.bitmap)
    assert error(got.weights, want.weights) < 1e-5

    runs = []
    for module, place in ((layer, device), (block, "cpu")):
        y, parameters = module(x.to(place)), dict(module.named_parameters(), x=x)
        y = y[0] if isinstance(y, tuple) else y
        grads = torch.autograd.grad(y, list(parameters.values()), dy.to(place))
        runs.append(dict(zip(parameters, grads, strict=True), y=y))
    got, want = runs[0], dict(in_our_layout(runs[1], folder))
    assert got.keys() == want.keys()
    for key in want:
        assert error(got[key], want[key]) < 1e-5, key


def test_from_block_copies_each_parameter_as_it_is():
    block = their_block(*BLOCKS["gpt_oss"][:3]).bfloat16().eval()
    block.router.float()
    block.experts.requires_grad_(False)
    before = copy.deepcopy(block.state_dict())
    with torch.no_grad():
        layer = MoE.from_block(block, balance=BalanceConfig(z_loss=0.1))
        assert not layer.training and layer.config.balance.z_loss == 0.1
        for name, parameter in layer.named_parameters():
            wanted = (torch.float32, True) if name.startswith("gate") else (torch.bfloat16, False)
            assert (parameter.dtype, parameter.requires_grad) == wanted and parameter.is_contiguous()
            parameter.zero_()
    assert all(same_bytes(value, before[name]) for name, value in block.state_dict().items())


def test_from_block_without_groups():
    block = their_block("glm4_moe", "Glm4MoeMoE", {"n_group": 1, "topk_group": 1})
    x = torch.randn(2, 9, H)
    assert error(MoE.from_block(block)(x), block(x)) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings", "recipe", "message"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}, "bf16", "jitter_noise=0.1"),
        ("mixtral", {"hidden_act": "relu"}, "bf16", "activation is none of"),
        ("mixtral", {}, "nvfp4", "intermediate_size=16 must be a multiple of 32"),
        ("nemotron_h", GROUPS | {"mlp_bias": True}, "bf16", "differ in shared_experts.down_proj.bias"),
    ],
)
def test_from_block_refuses_what_it_would_change(family, settings, recipe, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_block(their_block(*BLOCKS[family][:2], settings), recipe)


def test_from_block_names_the_blocks_that_it_knows():
    with pytest.raises(ValueError, match=r"block is a Linear; .*MixtralSparseMoeBlock"):
        MoE.from_block(torch.nn.Linear(2, 2))
