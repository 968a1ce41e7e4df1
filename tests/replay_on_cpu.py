"""Replay without a GPU: the recorded addresses become tensors again, and go to Triton's interpreter."""

import ctypes

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from moedist.runtime.replay import cache, launches


def at(address, dtype):
    """A tensor of one element. The interpreter takes only its address, and reads on from there."""
    if not address:
        return torch.empty(0, dtype=dtype)
    # The interpreter gives all tensors at one address the first one's storage, so that must do for any dtype.
    return torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=dtype)[:1]


def restored(value, example):
    """The argument as a plain launch has it. It must be one for which Triton would choose the example's kernel."""
    if isinstance(example, tuple):
        items = [restored(*pair) for pair in zip(value, example, strict=True)]
        return type(example)(*items) if hasattr(example, "_fields") else tuple(items)
    if isinstance(example, torch.Tensor):
        assert value % 16 == example.storage_offset() * example.itemsize
        return at(value, example.dtype)
    if isinstance(example, TensorDescriptor):
        base = at(value.base.data_ptr(), example.base.dtype)
        return TensorDescriptor(base, value.shape, value.strides, example.block_shape, value.padding)
    assert type(value) is type(example)
    if type(example) is int:
        assert (example != 1 or value == 1) and (example % 16 or value % 16 == 0)
    return value


def starter(jit, examples, options):
    def run(*args):
        jit[args[:3]](*restored(args[4:], tuple(examples)), **options)

    return run, ()


def install(patch):
    patch.setattr(cache, "REPLAY_DEVICES", {"cpu"})
    patch.setattr(launches, "starter", starter)
