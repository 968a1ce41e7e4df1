"""Print as JSON what reaches the driver through `@kernel`, a replay, and Triton alone, on a GPU that is not here.

Needs a process without TRITON_INTERPRET: `PYTHONPATH=scripts python -m tests.runtime.launches`.
"""

import json
from functools import partial
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.audit.offline import TARGETS, pretend_driver
from moedist.runtime import compat
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.replay import cache, recorded
from moedist.runtime.replay.launches import Descriptor


@kernel("count")
def probe(buffers, descriptor, stride, count, SIZE: tl.constexpr):
    tl.store(buffers[0] + tl.arange(0, SIZE) * stride, count)


def launch(buffers, described, block, stride, count, size, warps, **options):
    descriptor = TensorDescriptor.from_tensor(described, [16, int(block)])
    probe[3, 2](buffers, descriptor, stride, count, SIZE=size, num_warps=warps, **options)


def calls():
    """The first three share a kernel. Each other one needs its own."""
    x = torch.zeros(16, 64)

    def call(buffers=(x, None), block=16, stride=16, count=2, size=32, warps=4):
        return buffers, x, block, stride, count, size, warps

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
        call(size=64),
        call(warps=2),
    ]


def plain(value):
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    if isinstance(value, TensorDescriptor | Descriptor):
        return [value.base.data_ptr(), list(value.shape), list(value.strides), value.padding]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def main():
    pretend_driver(TARGETS["sm_90"])
    triton.knobs.language.default_fp_fusion = False  # which must not reach our kernels
    launches, cases = [], calls()

    def record(*args):
        launches.append({"place": args[:4], "kernel": args[4], "metadata": args[5], "args": plain(args[9:])})

    def launches_of(function, cases):
        launches.clear()
        for args in cases:
            function(*args)
        return list(launches)

    def load(compiled):
        compiled.function, compiled._run = compiled.hash, record

    CompiledKernel._init_handles = load
    with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as search:
        report = {"ours": launches_of(launch, cases * 2), "searches": search.call_count}
    cache.REPLAY_DEVICES, replayed = {"cpu"}, recorded(launch)
    report |= {"replays": launches_of(replayed, cases * 2), "recordings": len(cache.RECORDINGS[launch])}
    with mock.patch.object(compat, "triton_launches_are_watched", return_value=True):
        report["watched"] = launches_of(launch, cases)
    with mock.patch.dict(globals(), probe=probe.jit):
        print(json.dumps(report | {"tritons": launches_of(partial(launch, enable_fp_fusion=True), cases)}))


if __name__ == "__main__":
    main()
