"""Compile the kernels that a piece of code would launch, for a card that is not here.

Needs a process without TRITON_INTERPRET: `python -m tests.ahead_of_time CAPABILITY` prints a JSON summary.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import moedist
from moedist import backend
from moedist.gemm import grouped_kernel
from moedist.gemm.tiles import Card
from moedist.router.capacity import keep_heaviest
from moedist.router.topk import weigh

CARDS = {
    80: Card(108, 163 * 1024),
    90: Card(132, 227 * 1024, hopper=True),
    100: Card(148, 227 * 1024),
    120: Card(170, 99 * 1024),
}
GROUPED = moedist.RouterConfig(score_function="sigmoid", num_groups=8, group_topk=4, expert_bias=True)


def pretend_card(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 7, get_current_target=lambda: target)
    )


def compile_instead_of_launching(capability):
    """From now on a launch on meta tensors only compiles. Returns the list that collects the compiled kernels."""
    pretend_card(capability)
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel not in compiled:
            compiled.append(kernel)

    triton.JITFunction.run = compile_only
    grouped_kernel.card = lambda device: CARDS[capability]
    backend.KERNEL_DEVICES.add("meta")
    torch.is_autocast_enabled = lambda device: False  # meta has no autocast
    return compiled


def step(recipe, tokens, *sizes, **options):
    layer = moedist.MoE(moedist.MoEConfig(*sizes, recipe=recipe, **options), device="meta", dtype=torch.bfloat16)
    x = torch.empty(tokens, sizes[0], device="meta", dtype=torch.bfloat16, requires_grad=True)
    layer(x).backward(torch.empty_like(x))


def main(capability):
    compiled = compile_instead_of_launching(capability)
    recipes = ["bf16", moedist.Recipe(matmul="fp8" if capability >= 89 else "bf16")]

    def steps(tokens):
        for recipe in recipes:
            step(recipe, tokens, 2048, 768, 128, 8)
        step(recipes[1], tokens, 2048, 768, 128, 8, router=GROUPED, activation="gpt_oss", mlp_bias=True)
        logits = torch.empty(tokens, 128, device="meta")  # on this device the layer would skip these two custom ops
        keep_heaviest(moedist.router.route(logits, 8), logits.new_empty((), dtype=torch.int64))
        weigh(logits, None, 8, GROUPED)

    steps(16384)
    first = len(compiled)
    for tokens in (1, 1000, 300_001):
        steps(tokens)
    kernels = [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "mma": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S*", kernel.asm["ptx"]))),
            "float_atomics": bool(re.search(r"\b(atom|red)\.\S*f(16|32|64)", kernel.asm["ptx"])),
        }
        for kernel in compiled
    ]
    limit = CARDS[capability].shared_memory
    print(json.dumps({"kernels": kernels[:first], "recompiled": kernels[first:], "shared_limit": limit}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
