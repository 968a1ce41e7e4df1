"""Private names of torch's tensors and devices."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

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
