"""Repairs to Triton's interpreter, which misrounds narrow floats and multiplies bf16 bits as integers."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


@functools.cache
def values_by_bits(narrow):
    dtype, bits = NARROW[narrow]
    return torch.arange(256**bits.itemsize).to(bits).view(dtype).float().numpy()


def widen(handle):
    if handle.dtype.scalar not in NARROW:
        return handle.data.astype(np.float32)
    return values_by_bits(handle.dtype.scalar).take(handle.data)


def scaled(codes, scales):
    """Packed e2m1 codes [R, K/2] times their e4m3 or e8m0 scales [R, K/block]."""
    table = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
    values = table[np.stack([codes & 15, codes >> 4], -1)].reshape(len(codes), -1)
    if scales.dtype.scalar == tl.float8e4nv:
        factors = widen(scales)
    else:
        factors = np.where(scales.data == 255, np.nan, 2.0 ** (scales.data - 127.0)).astype(np.float32)
    return values * factors.repeat(values.shape[1] // factors.shape[1], 1)


@functools.cache
def repair():
    plain_cast, patch_tensor = InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor
    plain_reduce, plain_splat = ReduceOps.apply_impl, InterpreterBuilder.create_splat

    def cast(self, source, target, rounding=None):
        if target.scalar in NARROW:
            dtype, bits = NARROW[target.scalar]
            return TensorHandle(torch.from_numpy(widen(source)).to(dtype).view(bits).numpy(), target.scalar)
        if source.dtype.scalar in NARROW:
            source = TensorHandle(widen(source), tl.float32)
        return plain_cast(self, source, target)

    def dot(self, a, b, acc, *options):
        return TensorHandle(widen(a) @ widen(b) + acc.data, acc.dtype.scalar)

    def dot_scaled(self, a, a_scales, _a_format, b, b_scales, _b_format, _fast, _a_packed, _b_packed, acc):
        return TensorHandle(scaled(a.data, a_scales) @ scaled(b.data.T, b_scales).T + acc.data, tl.float32)

    def splat(self, type, scalar):
        """A comparison's handle has its operands' type, and 3.9 refuses a mask that has thereby become integers."""
        return plain_splat(self, type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def allow_runtime_loop_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot, InterpreterBuilder.create_splat = dot, splat
    InterpreterBuilder.create_dot_scaled = dot_scaled  # 3.6 has none, and 3.8 reads e4m3 scales as e8m0
    # On the GPU these return the other operand when one is NaN.
    InterpreterBuilder.create_fma = lambda self, x, y, z: TensorHandle(  # its own rounds the product
        (x.data.astype(np.longdouble) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    # Reducing with a function of our own would call it once for each element.
    ReduceOps.apply_impl = lambda self, inputs: (
        self.min_max(inputs[0], np.max) if self.combine_fn.fn.__name__ == "larger" else plain_reduce(self, inputs)
    )
    interpreter._patch_lang_tensor = allow_runtime_loop_bounds
    tl.constexpr.__rmod__ = lambda self, other: other % self.value  # loop counters are Python integers here


def _patch_the_language_once():
    """Triton patches its language for each launch and each nested call, and undoes it after the launch."""
    patch_language, patched = interpreter._patch_lang, set()

    @functools.cache
    def for_good(function):
        modules = frozenset(id(value) for value in function.__globals__.values() if value is tl or value is tl.core)
        if modules not in patched:
            patched.add(modules)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = for_good


def _call_each_builtin_directly():
    """Triton wraps each builtin twice, to pass it the interpreter's semantic and to check that it got one."""

    def patch(owner, name, builtin, _builder, scope):
        function, semantic = getattr(builtin, "__wrapped__", builtin), interpreter.interpreter_semantic
        scope.set_attr(owner, name, lambda *args, _semantic=None, **named: function(*args, _semantic=semantic, **named))

    interpreter._patch_attr = patch


def _build_each_type_once():
    """Every result builds and checks its type and its shape anew, though a kernel has few different ones."""
    init_block, init_tensor, blocks = tl.block_type.__init__, tl.tensor.__init__, {}

    def block(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            init_block(self, element, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def tensor(self, handle, type):
        if "tensor_fields" not in vars(type):
            init_tensor(self, None, type)
            type.tensor_fields = vars(self)
        self.__dict__ = type.tensor_fields | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    numpy_dtype = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: numpy_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _match_each_pair_of_operands_once():
    """Remember the pairs whose tensors need no cast and no broadcast, and the tensors that their numbers become."""
    semantic, known = interpreter.interpreter_semantic, {}
    match = semantic.binary_op_type_checking_impl

    def kind(operand):
        return operand.type.name if isinstance(operand, tl.tensor) else (type(operand), operand)

    def matched(left, right, *flags, **options):
        key = kind(left), kind(right), flags, *options.items()
        if (made := known.get(key)) is not None:
            return left if made[0] is None else made[0], right if made[1] is None else made[1]
        results = match(left, right, *flags, **options)
        pairs = list(zip((left, right), results, strict=True))
        if all(after is before for before, after in pairs if isinstance(before, tl.tensor)):
            known[key] = [None if after is before else after for before, after in pairs]
        return results

    semantic.binary_op_type_checking_impl = matched


@functools.cache
def speed_up():
    """Take out work that changes no result. A process that interprets kernels never compiles one."""
    _patch_the_language_once()
    _call_each_builtin_directly()
    _build_each_type_once()
    _match_each_pair_of_operands_once()
    # Every integer operation is done again in 64 bits, for an assertion that the interpreter then leaves out.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
