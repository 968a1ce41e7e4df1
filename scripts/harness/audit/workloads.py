"""Calls on meta tensors that between them launch every kernel, at the sizes of Qwen3-30B-A3B."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.audit.offline import Target
from moedist import BalanceConfig, ExchangeConfig, MoE, MoEConfig, Recipe, RouterConfig, add_adapters, freeze
from moedist.comm.header import NEEDS, blank_header
from moedist.comm.plan import Sharding, plan_rows
from moedist.comm.rows import pack_results, pack_tokens, sum_returns
from moedist.config import LOSSES
from moedist.experts.accumulation.matrix_sum import join
from moedist.experts.accumulation.samples import Sample, unchanged
from moedist.experts.activation.plain import activate_all
from moedist.experts.backends.choice import choose_backend
from moedist.experts.backends.values import Pairs, WgradInputs
from moedist.gemm import grouped_mm
from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.gemm.low_rank import expand_into, low_rank_wgrad, shrink
from moedist.quant import quantize
from moedist.quant.formats import MXFP4, NVFP4, NVFP4_4OVER6
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.groups import TILE_ROWS, empty_groups
from moedist.quant.outputs import Operand
from moedist.router import Routing, bitmap_to_bytemap, route
from moedist.router.gate import Gate
from moedist.router.order import count_pairs
from moedist.router.topk import weigh
from moedist.w4a16.gemm import MAX_ROUTED_TOKENS
from moedist.w4a16.slots import sum_slots

HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
GROUPED = RouterConfig(score_function="sigmoid", num_groups=8, group_topk=4, expert_bias=True)
empty = partial(torch.empty, device="meta", dtype=torch.bfloat16)


def step(tokens: int, recipe: Recipe, **options: Any) -> None:
    layer = MoE(MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K, recipe=recipe, **options), "meta", torch.bfloat16)
    layer(empty(tokens, HIDDEN, requires_grad=True)).backward(empty(tokens, HIDDEN))


def accumulation(tokens: int, recipes: list[Recipe]) -> None:
    """Joining two micro-batches, and adding their weight gradient to an earlier sum."""
    for recipe in recipes:
        backend, routing = choose_backend(recipe, "swiglu", torch.device("meta"), torch.bfloat16), _routing(tokens)
        pairs = Pairs.of(routing, range(EXPERTS), tokens * TOP_K)
        z, dh = Operand(empty(tokens * TOP_K, 2 * WIDTH)), empty(tokens * TOP_K, WIDTH)
        dz = backend.activate_backward(z, dh, pairs, "swiglu")[1]
        inputs: Any = WgradInputs(backend.quantize_tokens(empty(tokens, HIDDEN), False), dz, pairs, down=False)
        earlier = empty(EXPERTS, 2 * WIDTH, HIDDEN, dtype=torch.float32)
        for dtype in (torch.float32, torch.bfloat16):
            backend.wgrad(backend.wgrad_operands(join([inputs, inputs])), dtype, 1.0, earlier)


def adapters(tokens: int, recipe: Recipe) -> None:
    """Rank 16 on frozen experts, and the kernels for unquantized activations."""
    tokens = max(tokens, MAX_ROUTED_TOKENS)  # fewer would take the CUDA kernels
    layer = MoE(MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K, recipe="bf16"), "meta", torch.bfloat16)
    add_adapters(freeze(layer, recipe), 16)(empty(tokens, HIDDEN, requires_grad=True)).backward(empty(tokens, HIDDEN))
    low_rank(tokens, torch.bfloat16, 16)


def _routing(tokens: int) -> Routing:
    return route(empty(tokens, EXPERTS, dtype=torch.float32), TOP_K)


def rest_of_the_router(tokens: int) -> None:
    """What only the router's public functions and converted models launch."""
    logits = empty(tokens, EXPERTS, dtype=torch.float32)
    routing = route(logits, TOP_K)
    bitmap_to_bytemap(routing.bitmap, EXPERTS)
    count_pairs(routing)
    for bitmap in (None, routing.bitmap):
        weigh(logits, bitmap, TOP_K, GROUPED)
    index, weights = empty(tokens, TOP_K, dtype=torch.int64), empty(tokens, TOP_K, requires_grad=True)
    Routing.from_indices(index, weights, EXPERTS).weights.backward(routing.weights)


def balancing(tokens: int) -> None:
    """The gate with the most usual loss, and then with a token mask, a capacity and every loss."""
    x, everything = empty(tokens, HIDDEN), BalanceConfig(**dict.fromkeys(LOSSES, 0.01), capacity_factor=1.25)
    for balance, mask in ((BalanceConfig(aux_loss=0.01), None), (everything, empty(tokens, dtype=torch.bool))):
        gate = Gate(MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K, balance=balance), "meta", torch.bfloat16)
        gate(x, mask).weights.backward(empty(tokens, TOP_K, dtype=torch.float32))


def wide_gate(tokens: int) -> None:
    """The gate's GEMMs as under autocast, where the weight is float32. `step` has them in bf16."""
    gate = Gate(MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K), "meta", torch.float32)
    for dtype in (torch.bfloat16, torch.float32):
        x = empty(tokens, HIDDEN, dtype=dtype, requires_grad=True)
        gate(x).weights.backward(empty(tokens, TOP_K, dtype=torch.float32))


def exchange(tokens: int) -> None:
    """What only several ranks launch: the plan, and rows on the wire."""
    routing, x = _routing(tokens), empty(tokens, HIDDEN)
    wide, narrow = (Sharding(range(EXPERTS // 8), 8, ExchangeConfig(return_bits=bits)) for bits in (16, 8))
    position, _ = plan_rows(routing, wide, blank_header("{}", NEEDS, x.device))
    pack_tokens(wide, position, x, NVFP4, routing)
    pack_tokens(wide, position, x, x.dtype, routing)
    pack_tokens(wide, position, x, MXFP4, None, draw_seed(x.device, True))
    for sharding in (wide, narrow):
        returned = pack_results(sharding, x, empty(tokens, dtype=torch.float32), position)
        sum_returns(sharding, position, [returned], x.dtype)


def four_over_six(tokens: int, recipe: Recipe) -> None:
    step(tokens, recipe)
    routing, sharding = _routing(tokens), Sharding(range(EXPERTS // 8), 8, ExchangeConfig())
    position, _ = plan_rows(routing, sharding, blank_header("{}", NEEDS, routing.bitmap.device))
    pack_tokens(sharding, position, empty(tokens, HIDDEN), NVFP4_4OVER6, routing)


def libraries(tokens: int) -> None:
    a = quantize(
        empty(tokens, HIDDEN), "nvfp4", outer="row", offsets=empty(EXPERTS, dtype=torch.int32), layout="blocked"
    )
    activate_all(empty(tokens, 2 * WIDTH), "swiglu")
    sum_slots(empty(tokens, TOP_K, HIDDEN), empty(tokens, EXPERTS // 8, dtype=torch.uint8), EXPERTS)
    unchanged(Sample.of(empty(EXPERTS, 2 * WIDTH, HIDDEN)), Sample.of(empty(EXPERTS, HIDDEN, WIDTH)))
    grouped_mm(a, quantize(empty(EXPERTS, WIDTH, HIDDEN), "nvfp4", outer="group", layout="blocked"), matmul="bf16")


def gemms(tokens: int, dtype: torch.dtype, n: int = 2 * WIDTH, k: int = HIDDEN) -> None:
    """The grouped GEMMs alone, each with all that it can do to its result. The layer has e4m3 only in tiles."""
    groups, fp8 = empty_groups(empty(EXPERTS, dtype=torch.int32), tokens * TOP_K), dtype.itemsize == 1
    values, floats, result = (
        partial(empty, dtype=dtype),
        partial(empty, dtype=torch.float32),
        torch.bfloat16 if fp8 else dtype,
    )
    x, dz, weight, factor = values(groups.rows, k), values(groups.rows, n), values(EXPERTS, n, k), floats(groups.rows)
    bias = empty(EXPERTS, n, dtype=result)
    m_grouped_gemm(Operand(x, factor), Operand(weight, floats(EXPERTS)), groups, result, factor, bias)
    if fp8:
        dz, x = (values(groups.tile_count, width, TILE_ROWS) for width in (n, k))
    else:
        m_grouped_gemm(Operand(dz), Operand(weight.mT), groups, result, factor)
    k_grouped_gemm(Operand(dz, floats(EXPERTS)), Operand(x), groups, result, 1.0, floats(EXPERTS, n, k))


def low_rank(tokens: int, dtype: torch.dtype, rank: int) -> None:
    """The adapters' GEMMs, and a grouped GEMM with their term."""
    groups = empty_groups(empty(EXPERTS, dtype=torch.int32), tokens * TOP_K)
    x, a = Operand(empty(groups.rows, HIDDEN, dtype=dtype)), empty(EXPERTS, rank, HIDDEN, dtype=torch.float32)
    low_rank_wgrad(x, shrunk := shrink(x, a, groups, 1.0), groups, None, 1.0, True)
    expand_into(x.values, shrunk, a.mT, groups, None)
    m_grouped_gemm(x, Operand(empty(EXPERTS, HIDDEN, HIDDEN, dtype=dtype)), groups, dtype, None, None, (shrunk, a.mT))


def gate(tokens: int) -> None:
    layer = Gate(MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K), "meta", torch.bfloat16)
    layer(empty(tokens, HIDDEN, requires_grad=True)).weights.backward(empty(tokens, TOP_K, dtype=torch.float32))


def gemm_workloads(target: Target) -> dict[str, Callable[[int], None]]:
    """The GEMMs alone. sm_89 leaves to sm_86 the dtypes for which their code is much the same."""
    if target.gpu.has_fp8:
        return {"bf16": partial(gemms, dtype=torch.bfloat16), "e4m3": partial(gemms, dtype=torch.float8_e4m3fn)}
    return {
        "bf16": partial(gemms, dtype=torch.bfloat16),
        "fp16, odd sizes": partial(gemms, dtype=torch.float16, n=1001, k=1003),
        "float32": partial(gemms, dtype=torch.float32),
        "gate": gate,
        "adapters": partial(low_rank, dtype=torch.bfloat16, rank=16),
        "float32 adapters": partial(low_rank, dtype=torch.float32, rank=32),
    }


def workloads(target: Target) -> dict[str, Callable[[int], None]]:
    """Return the workloads for a target, by name. Each is a function of the number of tokens."""
    if target.only_gemms:
        return gemm_workloads(target)
    has_fp8, amd = target.gpu.has_fp8, target.triton.backend == "hip"
    decoded = "fp8" if has_fp8 else "bf16"
    recipes = {
        "bf16": Recipe(name="bf16"),
        **{name: Recipe(name=name, matmul=decoded) for name in ("nvfp4", "nvfp4_fp8grad", "mxfp4")},
        "nvfp4_nvidia": Recipe(name="nvfp4_nvidia", matmul="bf16"),
    }
    if target.gpu.has_fp4:
        recipes["nvfp4, fp4"] = Recipe(matmul="fp4")
    else:
        recipes["nvfp4, requantize"] = Recipe(matmul=decoded, requantize=True)
    if target.gpu.is_hopper:  # elsewhere nvfp4_fp8grad's gradients stand for it
        recipes["fp8"] = Recipe(name="fp8")
    if has_fp8 or amd:
        recipes["mxfp4, fp4"] = Recipe(name="mxfp4", matmul="fp4")
    narrow = Recipe(matmul=decoded, preactivation_bits=8 if has_fp8 else 16)
    summed = [recipes[name] for name in ("bf16", "nvfp4", "nvfp4, fp4") if name in recipes]
    return {
        **{name: partial(step, recipe=recipe) for name, recipe in recipes.items()},
        "options": partial(step, recipe=narrow, router=GROUPED, activation="gpt_oss", mlp_bias=True),
        "accumulation": partial(accumulation, recipes=summed),
        "four over six": partial(four_over_six, recipe=Recipe(matmul=decoded, four_over_six=True)),
        "adapters": partial(adapters, recipe=Recipe(name="nvfp4_w4a8" if has_fp8 else "nvfp4", matmul=decoded)),
        "router": rest_of_the_router,
        "balancing": balancing,
        "float32 gate": wide_gate,
        "exchange": exchange,
        "libraries": libraries,
    }
