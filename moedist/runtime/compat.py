"""The private names of torch and Triton that moedist needs. No other module uses one, and a test holds them to that.

When a new version of either library moves something, this is the file to mend. Overrides of `nn.Module`'s hooks, such
as `_apply`, have to stay in their classes.
"""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy

# Tensors and devices

assert_async = torch._assert_async
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
local_shape_and_offset = compute_local_shape_and_global_offset
wrapper_tensor: Any = Tensor._make_wrapper_subclass  # a subclass's instance with no storage
no_torch_function: Any = torch._C._disabled_torch_function_impl
tree_leaves = torch.utils._pytree.tree_leaves


def version_of(tensor: Tensor) -> int:
    """How many in-place changes of the tensor torch has recorded. It records none for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_ordinary(tensor: Tensor) -> bool:
    """Whether torch's own code runs the tensor's ops, as it does for a `Parameter`."""
    kind: Any = type(tensor)
    plain = kind is Tensor or kind.__torch_function__ is torch._C._disabled_torch_function_impl
    return plain and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def raw_stream(device: int) -> int:
    """The address of the current CUDA stream, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def carved_out_multiprocessors() -> int:
    """How many multiprocessors the user has told torch to keep free of its persistent kernels, for NCCL."""
    return torch._C._get_sm_carveout_experimental() or 0


# The compiler, the profiler and dispatch modes

outside_graph = torch._disable_dynamo  # unlike `torch.compiler.disable`, it does not import the compiler until called
profiler_enabled = torch.autograd._profiler_enabled
_FAKE = torch._C._TorchDispatchModeKey.FAKE


def tracing() -> bool:
    """Whether tensors are fake, and so have shapes but no values, as they are while the compiler builds a graph."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def compiler_captures_scalars() -> bool:
    """Whether the user has told `torch.compile`, which must be at work, to take `Tensor.item` into its graph."""
    symbols = _compiler_symbols()
    return symbols.allow_scalar_outputs and not hasattr(symbols, "moedist_captures")


def capture_scalars_in_this_graph() -> None:
    """Let traced ops give sizes that depend on the data. A `Tensor.item` in the user's code still breaks the graph."""
    symbols = _compiler_symbols()
    symbols.settings, symbols.moedist_captures = dataclasses.replace(symbols.settings, allow_scalar_outputs=True), True


def _compiler_symbols() -> Any:
    return torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def compiler_allows_graph_breaks() -> bool:
    """Whether `torch.compile`, which must be reading bytecode, was called without `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().one_graph


def compiler_is_in_checkpoint() -> bool:
    """Whether `torch.compile`, which must be reading bytecode, is inside an activation checkpoint."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return any("checkpoint" in str(each.source_target) for each in InstructionTranslator.current_tx().output.tracers)


def sizes_in(table: Tensor) -> list[list[Any]]:
    """The entries of a traced matrix of counts, as symbols whose values are known only when the graph runs."""
    # A run that only finds shapes writes no graph, and would complain of symbols that are not in its result.
    writing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    symbols = torch._C._get_dispatch_mode(_FAKE).shape_env
    with contextlib.nullcontext() if writing else symbols.ignore_fresh_unbacked_symbols():
        rows = [[entry.item() for entry in row] for row in table]
    for row in rows:
        for size in row:
            torch._check(size >= 0)
    return rows


def never_recompute(result: Tensor) -> None:
    """Have a graph's backward save this result of a stage if it needs it, even inside a checkpoint."""
    if (writer := torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)) is not None:
        from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
        from torch.fx.experimental.proxy_tensor import get_proxy_slot

        if (slot := get_proxy_slot(mb_unwrap_functional_tensor(result), writer.tracer, None)) is not None:
            for node in (slot.proxy.node, *slot.proxy.node.all_input_nodes):  # the item, and the op that gives the list
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def under_dispatch_mode() -> bool:
    """Whether the compiler, selective checkpointing or another tool is watching each op."""
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hide ops from selective checkpointing, which must see the same ones in both forwards, and from the compiler."""
    return _disable_current_modes() if under_dispatch_mode() else contextlib.nullcontext()


def has_modes() -> bool:
    """Whether a dispatch mode or a torch function mode, such as `torch.set_default_device`'s, is in force."""
    return under_dispatch_mode() or torch._C._is_torch_function_mode_enabled()


def modes_can_be_skipped() -> bool:
    """Whether all dispatch modes are selective checkpointing's, which recomputes what it does not see."""
    return all(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_dispatch_modes(), torch._C.DisableTorchFunction():
        yield


# Recording on fake tensors with symbolic sizes, and replaying. The imports take a second, so they wait until needed.

DispatchMode = TorchDispatchMode
NAMES_IN_SIZES = {"math": math, "torch": torch}
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
_KEYS = torch._C.DispatchKey
_AUTOGRAD_AND_AUTOCAST = functools.reduce(
    torch._C.DispatchKeySet.__or__,
    map(torch._C.DispatchKeySet, (_KEYS.AutogradFunctionality, _KEYS.AutocastCUDA, _KEYS.AutocastCPU)),
)
without_autograd_or_autocast = functools.partial(torch._C._ExcludeDispatchKeyGuard, _AUTOGRAD_AND_AUTOCAST)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def symbolic_fake_mode() -> Any:
    """A mode for fake tensors whose sizes may be symbols. It refuses ops whose results' shapes depend on values."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    symbols = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
    return FakeTensorMode(shape_env=symbols, allow_fallback_kernels=False)


def new_symbol(fake_mode: Any, value: int, name: str) -> torch.SymInt:
    """A size of at least 2. Where code branches on it, it acts as `value`, and the mode notes the condition."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbols = fake_mode.shape_env
    return symbols.create_symintnode(symbols.create_symbol(value, LocalSource(name), DimDynamic.DYNAMIC), hint=value)


def conditions_on_sizes(fake_mode: Any) -> list[str]:
    """Python for all that the code under this mode has learned about its symbols."""
    return list(dict.fromkeys(_python(guard.expr) for guard in fake_mode.shape_env.guards))


def python_for(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> str:
    return _python(size.node.expr)


def _python(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def without_wrapper(op: Any) -> Callable[..., Any]:
    """The C++ function behind an overload in `torch.ops`."""
    return op._op


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """`torch.empty_strided` on the current device. It skips the dispatcher, unless that would fill the memory."""
    if torch._C._get_deterministic_algorithms():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cpu if device.index is None else guards._empty_strided_cuda


# Autograd and activation checkpointing

in_function_transform = torch._C._are_functorch_transforms_active  # such as `torch.func.grad`
backward_id = torch._C._current_graph_task_id  # −1 outside a backward
running_node = torch._C._current_autograd_node
backward_accumulates = torch.autograd._is_checkpoint_valid  # into `.grad`, as `torch.autograd.grad` does not


@contextlib.contextmanager
def hooks_waiting(leaf: Tensor) -> Iterator[None]:
    """Autograd calls a leaf's hooks even with no gradient. Meanwhile they get no None, nor any call to read `.grad`."""
    before: Any = leaf._backward_hooks or {}
    after: Any = leaf._post_accumulate_grad_hooks or {}
    originals = (before, dict(before)), (after, dict(after))
    before.update({key: lambda grad, hook=hook: None if grad is None else hook(grad) for key, hook in before.items()})
    after.update(dict.fromkeys(after, lambda _: None))
    try:
        yield
    finally:
        for hooks, original in originals:
            hooks.update({key: hook for key, hook in original.items() if key in hooks})


def in_forward_mode() -> bool:
    """Whether any tensor can have a forward-mode tangent now."""
    return forward_ad._current_level >= 0


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _function_context(frame: FrameType, method: str) -> FunctionCtx | None:
    """The `ctx`, if the frame runs this method of an autograd function other than a compiled graph's."""
    code = frame.f_code
    if code.co_name != method or not code.co_argcount or code.co_varnames[0] == "self":
        return None
    ctx = frame.f_locals.get(code.co_varnames[0])
    return ctx if isinstance(ctx, FunctionCtx) and "CompiledFunction" not in type(ctx).__name__ else None


def _pack_hooks() -> list[Any]:
    """The first of each pair of saved-tensor hooks that is in force. torch shows only the innermost pair at a time."""
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack]


def may_be_checkpointed() -> bool:
    """A quick test that is False only if `enclosing_checkpoints` would find none."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or backward_id() != -1
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def enclosing_checkpoints() -> tuple[list[object], object | None]:
    """The activation checkpoints whose first forward runs the caller, and the innermost one that is recomputing it.

    torch has no public way to ask. Each comes as an object that lives from its forward to its backward: torch's record
    of a non-reentrant checkpoint, or the `ctx` of a reentrant one, which may be any library's autograd function.
    """
    starting: list[object] = [
        pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
        for pack in _pack_hooks()
        if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")
    ]
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    for frame in _callers(sys._getframe()) if in_function or backward_id() != -1 else ():
        if frame.f_code.co_name == "unpack_hook" and frame.f_code.co_qualname.startswith("_checkpoint_hook."):
            return starting, frame.f_locals["frame"]
        if (ctx := _function_context(frame, "backward")) is not None:
            return starting, ctx
        if (ctx := _function_context(frame, "forward")) is not None:
            starting.append(ctx)
    return starting, None


def enclosing_backwards() -> list[FunctionCtx]:
    """The `ctx` of each autograd function whose backward runs the caller, such as a reentrant checkpoint's."""
    return [ctx for frame in _callers(sys._getframe()) if (ctx := _function_context(frame, "backward")) is not None]


def writes_grad_of_input(ctx: Any) -> bool:
    """Whether the running backward adds to the `.grad` of the leaf that is an autograd function's first input."""
    try:
        return backward_accumulates() or torch._C._will_engine_execute_node(ctx.next_functions[0][0])
    except RuntimeError:  # which is how it says that `torch.autograd.grad` takes that gradient
        return False


# Pipelines


class PipelineCall(NamedTuple):
    """What `torch.distributed.pipelining` is doing with one of its stages.

    infers_shapes: it only learns the shapes. It undoes that pass's changes to buffers, and to nothing else.
    reduces: this backward is the step's last, or half of a split one, which adds to `.grad` behind autograd's back.
    """

    stage: Any
    schedule: Any
    infers_shapes: bool
    reduces: bool

    @property
    def scales_gradients(self) -> bool:
        return getattr(self.schedule, "scale_grads", False)

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule runs any backward in two halves, for the input and for the weights."""
        by_rank = (getattr(self.schedule, "pipeline_order", None) or {}).values()
        halves = any(each and each.computation_type.name == "BACKWARD_WEIGHT" for own in by_rank for each in own)
        return halves and self.stage.dw_builder is None


# torch 2.11's split backward loses hold of an autograd function's node, and adds up its different outputs' gradients.
SPLITS_FUNCTIONS = torch.__version__ >= "2.14"
_INFERRING = {"_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference"}
_STAGE_METHODS = {*_INFERRING, "forward_maybe_with_nosync", "backward_maybe_with_nosync"}


def pipeline_call() -> PipelineCall | None:
    """It looks at all threads, since a GPU's backward has one of its own."""
    if "torch.distributed.pipelining" not in sys.modules:
        return None
    for frame in sys._current_frames().values():
        while frame is not None and frame.f_code.co_name not in _STAGE_METHODS:
            frame = frame.f_back  # type: ignore[assignment]
        if frame is not None and frame.f_globals["__name__"].startswith("torch.distributed.pipelining"):
            return _pipeline_call_in(frame)
    return None


def _pipeline_call_in(frame: FrameType) -> PipelineCall:
    names, stage = frame.f_locals, frame.f_locals["self"]
    steps = (each for each in _callers(frame) if each.f_code.co_name in ("_step_microbatches", "step"))
    schedule = next((each.f_locals.get("self") for each in steps), None)
    reduces = names.get("last_backward", False) or names.get("backward_type") == "weight"
    return PipelineCall(stage, schedule, frame.f_code.co_name in _INFERRING, reduces)


# Process groups, wrappers and optimizers

# The attributes under which `torch.compile`, activation checkpointing and FSDP hold the module that they wrap.
COMPILED_MODULE, CHECKPOINTED_MODULE = "_orig_mod", "_checkpoint_wrapped_module"
WRAPPED_MODULES = {COMPILED_MODULE, CHECKPOINTED_MODULE, "_fsdp_wrapped_module"}


def process_group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def device_of_group(group: dist.ProcessGroup) -> torch.device:
    """The group's accelerator, or the CPU if it is only for that."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator in group._device_types else torch.device("cpu")


def summed_over(group_name: str, tensor: Tensor) -> Tensor:
    """An all-reduce that takes its group by name, which compiled code can do too."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group_name))


def functional_all_to_all(
    rows: Tensor, receive: list[int], send: list[int], group: dist.ProcessGroup
) -> tuple[Tensor, bool]:
    """Start an all-to-all as an op with a result, and say if rows travel. A traced or a saved one sends none."""
    pending = torch._C._distributed_c10d._get_work_registry_size
    before = pending()
    return torch.ops._c10d_functional.all_to_all_single(rows, receive, send, group.group_name), pending() > before


def wait_for_collective(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def arrived(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of one of DTensor's collectives, which torch's own ops would wait for."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def with_parameters(module: nn.Module, tensors: dict[str, Tensor]) -> contextlib.AbstractContextManager[None]:
    """What `torch.func.functional_call` does around its call."""
    return _reparametrize_module(module, tensors, tie_weights=True)


def tensor_parallel_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """The groups over which `parallelize_module` has placed parameters. FSDP puts its own dimensions before those."""
    planned = (module for module in model.modules() if getattr(module, "_distribute_module_applied", False))
    meshes = (each.device_mesh for module in planned for each in module.parameters() if isinstance(each, DTensor))
    return list(dict.fromkeys(mesh.get_group(mesh.ndim - 1) for mesh in meshes))


def local_tensor(whole: DTensor) -> Tensor:
    """`to_local` without its autograd node."""
    return whole._local_tensor


def placed_like(local: Tensor, whole: DTensor) -> DTensor:
    """`from_local` without its checks, for a tensor with the shape, strides and dtype of `whole`'s local one."""
    return DTensor(local, whole._spec, requires_grad=False)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """FSDP marks a module even if it wraps only a parent, which cannot be found from the module."""
    return getattr(module, "_is_fsdp_managed_module", False)


def lightning_trainer(module: nn.Module) -> Any:
    """The `Trainer` of a `LightningModule`, or None. The public property raises without one, or gives Fabric's shim."""
    return getattr(module, "_trainer", None)


def prepared_models(accelerator: Any) -> list[nn.Module]:
    """The models that an `Accelerator` has prepared, and so would save."""
    return accelerator._models


COMPOSED_MODULES = _module_state_mapping  # all that have been through `fully_shard`, and the likes of it


def _is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # it is not imported for a model without it
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def fsdp_modules() -> list[nn.Module]:
    return list(filter(_is_fsdp, COMPOSED_MODULES))


def own_fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that one `fully_shard` has made."""
    state = module._get_fsdp_state()
    own = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in own if group]


def fsdp_owners(group: Any, trained: bool = False) -> set[nn.Module]:
    """The modules whose parameters are in one of FSDP's groups, or only those whose `trained` ones are."""
    return {each._module_info.module for each in group.fsdp_params if each.sharded_param.requires_grad or not trained}


def fsdp_reduction(group: Any) -> tuple[list[dist.ProcessGroup], float | None]:
    """The ranks over which one of FSDP's groups sums, and its factor from `set_gradient_divide_factor`."""
    groups = (getattr(group.mesh_info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [each for each in groups if each is not None], group.gradient_divide_factor


def ddp_averages(wrapper: Any) -> bool:
    """Whether a `DistributedDataParallel` has no communication hook but torch's own."""
    return all(getattr(hook, "__module__", "").startswith("torch.") for hook, _ in wrapper._comm_hooks)


def resharded(model: nn.Module) -> list[nn.Module]:
    """The model's `fully_shard`s. They free what they have gathered, and so hold the parameters of an optimizer."""
    modules: list[Any] = list(filter(_is_fsdp, model.modules()))
    for module in modules:
        module.reshard()
    return modules


def fsdp_groups(model: nn.Module) -> dict[Tensor, Any]:
    """The group that reduces each parameter of the model's `fully_shard`s, which are `resharded`."""
    groups = (group for module in resharded(model) for group in own_fsdp_groups(module))
    return {each.sharded_param: group for group in groups for each in group.fsdp_params}


def fsdp_reshards_after_forward(module: nn.Module) -> bool:
    """Whether `fully_shard` has wrapped the module, whose parameters it frees between the forward and the backward."""
    return _is_fsdp(module) and any(group._reshard_after_forward for group in own_fsdp_groups(module))


def fsdp_needs_every_gradient(group: Any) -> bool:
    """Whether one of `fsdp_groups` is now set to keep sums between backwards, or to fill in missing gradients."""
    return not (group.reduce_grads and group.all_reduce_grads) or getattr(group, "reduce_scatter_unused_params", False)


def is_offloaded(module: nn.Module) -> bool:
    """Whether Accelerate loads the module's parameters for each forward."""
    return hasattr(module, "_hf_hook") and any(parameter.is_meta for parameter in module.parameters())


def leave_out_of_ddp(wrapper: Any, parameters: set[Tensor]) -> list[Tensor]:
    """Take parameters from a `DistributedDataParallel` that is being built, and return those that it still has."""
    wrapper._module_parameters = [each for each in wrapper._module_parameters if each not in parameters]
    return wrapper._module_parameters


def run_last(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """From a global hook, make these the last of the optimizer's own, which torch has not begun to call."""
    for hook, hooks, register in (
        (before, optimizer._optimizer_step_pre_hooks, optimizer.register_step_pre_hook),
        (after, optimizer._optimizer_step_post_hooks, optimizer.register_step_post_hook),
    ):
        key = next((key for key, each in hooks.items() if each is hook), None)
        hooks.move_to_end(register(hook).id if key is None else key)


def muon_rate(lr: float, adjust_lr_fn: str | None, shape: torch.Size) -> float:
    """The rate that `torch.optim.Muon` gives the orthogonalized update of an [outputs, inputs] matrix."""
    from torch.optim._muon import _adjust_lr

    return _adjust_lr(lr, adjust_lr_fn, shape)


# Triton, which is imported only where there is a GPU


def triton_launches_are_watched(triton: Any) -> bool:
    """Whether a profiler has asked Triton to show it each launch."""
    before, after = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def launcher_of(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What starts a compiled kernel, and what it takes between the stream and the kernel's arguments."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def launch_compiled(compiled: Any, grid: tuple[int, ...], stream: int, args: Sequence[Any]) -> None:
    """Launch what Triton has compiled, with all of the kernel's arguments and with addresses in place of tensors."""
    run, settings = launcher_of(compiled)
    run(*(*grid, 1, 1)[:3], stream, *settings, *args)
