"""What autocast and TF32 must leave alone."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moedist
from moedist import ExchangeConfig, MoE, MoEConfig, RouterConfig
from moedist.router.gate.function import apply_gate
from tests.parallel.problems import local
from tests.ranks import on_ranks
from tests.reference import EXACT, data, results
from tests.sides import BEST_DEVICE, GPU, error, same_bytes, within

OPTIONS = {"mlp_bias": True, "shared_intermediate_size": 32, "shared_expert_gate": True}
RULE = RouterConfig()
HALVES = [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]


def step_under_the_other_half(mesh, recipe, dtype, other):
    """The results with the backward inside autocast, and those of the layer in float32."""
    torch.manual_seed(0)
    layer = MoE(
        MoEConfig(64, 32, 4, 2, recipe=recipe, exchange=ExchangeConfig(chunks=2), **OPTIONS), BEST_DEVICE, dtype
    )
    wide, batch = copy.deepcopy(layer).float(), data(dtype=dtype, shape=(20, 64))
    for module in (layer, wide) if mesh else ():
        moedist.shard_experts(module, mesh)
    with torch.autocast(BEST_DEVICE.type, other):
        got = results(layer, *batch)
    assert {part.dtype for part in got} == {dtype}
    return [[local(part) for part in run] for run in (got, results(wide, *(part.float() for part in batch)))]


def every_case(mesh):
    return [step_under_the_other_half(mesh, recipe, *halves) for recipe in ("bf16", EXACT) for halves in HALVES]


def test_autocast_to_the_other_16_bit_dtype_with_shared_experts_and_chunks():
    for cases in (every_case(None), *on_ranks(2, every_case)):
        assert all(within(0.02, *runs) for runs in cases)


@pytest.mark.parametrize(("dtype", "other"), HALVES)
def test_layers_are_built_and_frozen_under_that_autocast_too(dtype, other):
    mlp = torch.nn.Module()
    mlp.w1, mlp.w2, mlp.w3 = (torch.nn.Linear(32, 32, device=BEST_DEVICE, dtype=dtype) for _ in range(3))
    mlp.forward = lambda x: mlp.w2(F.silu(mlp.w1(x)) * mlp.w3(x))
    layer, (x, _) = MoE(MoEConfig(32, 32, 4, 2, **OPTIONS), BEST_DEVICE, dtype), data(dtype=dtype, shape=(5, 32))
    want = moedist.freeze(copy.deepcopy(layer))(x)
    with torch.autocast(BEST_DEVICE.type, other):
        got = moedist.freeze(layer)(x), MoE.from_dense(mlp, 4, 2)(x)
    assert within(0.02, got, (want, mlp.forward(x)))


MATMULS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


@pytest.fixture
def precisions():
    """A function that reads torch's settings, which are put back afterwards."""
    yield lambda: [each.fp32_precision for each in MATMULS]
    torch.set_float32_matmul_precision("highest")
    for each in (torch.backends, *MATMULS):
        each.fp32_precision = "none"


def gate_logits(x, weight, mask):
    return apply_gate(x, weight, None, mask, None, None, 1, RULE._text)[2]


def test_selective_checkpointing_can_save_the_gate_s_product():
    def policy(context, op, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE if op.overloadpacket is torch.ops.aten.mm else CheckpointPolicy.PREFER_RECOMPUTE
        )

    x, weight = torch.randn(5, 8, requires_grad=True), torch.randn(4, 8)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    runs = (
        checkpoint(gate_logits, x, weight, None, use_reentrant=False, context_fn=contexts),
        gate_logits(x, weight, None),
    )
    assert same_bytes(*(torch.autograd.grad(logits.sum(), x)[0] for logits in runs))


def allow_in_the_old_way():
    torch.set_float32_matmul_precision("medium")


def allow_everywhere():
    torch.backends.fp32_precision = "tf32"


def test_the_gate_leaves_an_inherited_setting_inherited(precisions):
    allow_everywhere()
    gate_logits(*torch.ones(2, 4, 4, device=BEST_DEVICE), None)
    torch.backends.fp32_precision = "ieee"
    assert precisions() == ["ieee", "ieee"]


@pytest.mark.parametrize("allow", [allow_in_the_old_way, allow_everywhere])
@pytest.mark.parametrize("compiling", [False, True])
def test_the_gate_s_logits_are_float32_when_the_program_allows_less(allow, compiling, precisions):
    torch.compiler.reset()
    x, weight = torch.randn(256, 512, device=BEST_DEVICE), torch.randn(64, 512, device=BEST_DEVICE)
    want = gate_logits(x, weight, None)
    assert error(want, x.double() @ weight.double().T) < 1e-6
    function = (
        torch.compile(lambda *args: gate_logits(*args), backend="inductor" if GPU else "aot_eager")
        if compiling
        else gate_logits
    )
    allow()
    before = precisions()
    assert same_bytes(function(x, weight, None), want) and precisions() == before
    assert not GPU or error(x @ weight.T, want) > 1e-4  # the program's own products still take TF32
