"""The private names of torch and Triton that moedist needs. No other module uses one, and a test holds them to that.

When a new version of either library moves something, this is the package to mend. Overrides of `nn.Module`'s hooks,
such as `_apply`, have to stay in their classes.

Callers write `compat.NAME`, whichever file defines the name, and so that is also where a test patches it.
"""

from moedist.runtime.compat.autograd import *
from moedist.runtime.compat.compiler import *
from moedist.runtime.compat.distributed import *
from moedist.runtime.compat.fsdp import *
from moedist.runtime.compat.launches import *
from moedist.runtime.compat.optimizers import *
from moedist.runtime.compat.pipelining import *
from moedist.runtime.compat.recording import *
from moedist.runtime.compat.tensors import *
from moedist.runtime.compat.wrappers import *
