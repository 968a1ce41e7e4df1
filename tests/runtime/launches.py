"""Print as JSON what reaches the driver through `@kernel`, and through Triton alone, on a GPU that is not here.

Needs a process without TRITON_INTERPRET: `PYTHONPATH=scripts python -m tests.runtime.launches`.
"""

import json
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.audit.offline import TARGETS, pretend_driver
from moedist.runtime.launch import kernel


@kernel("count")
def probe(buffers, descriptor, stride, count, SIZE: tl.constexpr):
    tl.store(buffers[0] + tl.arange(0, SIZE) * stride, count)


def calls():
    """The first three share a kernel. Each other one needs its own."""
    x = torch.zeros(16, 64)

    def call(buffers=(x, None), block=16, stride=16, count=1, **options):
        return (buffers, TensorDescriptor.from_tensor(x, [16, block]), stride, count), {"SIZE": 32} | options

    return [
        call(),
        call(count=48),
        call(buffers=(x[1], None)),
        call(buffers=(x[0, 1:], None)),
        call(buffers=(x.half(), None)),
        call(buffers=(x, x)),
        call(block=32),
        call(stride=1),
        call(stride=17),
        call(count=2**31),
        call(SIZE=64),
        call(num_warps=2),
    ]


def plain(value):
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    if isinstance(value, TensorDescriptor):
        return id(value)
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def main():
    pretend_driver(TARGETS["sm_90"])
    launches, cases = [], calls()

    def record(*args):
        launches.append({"place": args[:4], "kernel": args[4], "metadata": args[5], "args": plain(args[9:])})

    def load(compiled):
        compiled.function, compiled._run = compiled.hash, record

    CompiledKernel._init_handles = load
    with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as search:
        for args, options in cases * 2:
            probe[3, 2](*args, **options)
    ours = len(launches)
    for args, options in cases:
        probe.jit[3, 2](*args, **options)
    print(json.dumps({"ours": launches[:ours], "tritons": launches[ours:], "searches": search.call_count}))


if __name__ == "__main__":
    main()
