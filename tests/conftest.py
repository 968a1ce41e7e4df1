import contextlib
import gc
import importlib.util
import os
import re
import traceback

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # each process would first probe for vector instructions, for seconds
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each rank that compiles starts a pool, which imports torch
    with contextlib.suppress(AttributeError, OSError):  # ranks outnumber cores, and each message would preempt one
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.repair()
        interpreter.speed_up()

from moedist.runtime import gpu
from moedist.runtime.replay import cache
from tests.sides import BEST_DEVICE, GPU, forget_recordings, kernels, without_replay

# How moedist refuses an option that needs FP8, and how Triton refuses the type.
NEEDS_FP8 = r"needs an NVIDIA GPU of compute capability 8\.9|type fp8e4nv not supported in this architecture"

torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test that is not marked slow")
    parser.addoption("--all-targets", action="store_true", help="audit the kernels on every target, not only on sm_90")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept = [item for item in items if config.option.all_targets or not item.get_closest_marker("other_target")]
    if config.option.quick:
        # The last case of a test that takes `device` runs on the kernels.
        kept = list({item.nodeid.split("[")[0]: item for item in kept if not item.get_closest_marker("slow")}.values())
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    # The audits take minutes each, so they start first, and the workers even out over short tests.
    items[:] = sorted(kept, key=lambda item: item.path.name != "test_audit.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a GPU without FP8, skip a test that asks for it. The audit shows that no recipe does so by itself."""
    try:
        return (yield)
    except Exception as error:
        lacks_fp8 = GPU and not gpu.describe(BEST_DEVICE).has_fp8
        if lacks_fp8 and re.search(NEEDS_FP8, "".join(traceback.format_exception(error))):
            pytest.skip("needs a GPU with FP8")
        raise


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, and every full collection would walk through it
    gc.set_threshold(50_000)  # tracing and interpreting make many objects that die young


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _recordings(request):
    """Tests share recordings, which also checks that none is stale. But a recording does not see a patch."""
    patches = "monkeypatch" in request.fixturenames
    if patches or max(map(len, cache.RECORDINGS.values())) > cache.MAX_RECORDINGS // 2:
        forget_recordings()
    yield
    if patches:
        forget_recordings()


@pytest.fixture
def plain_calls():
    """For a test that watches or replaces the Python inside a stage."""
    with without_replay():
        yield


@pytest.fixture(params=["reference", "kernel"])
def device(request):
    """Runs a test twice: on the references, and on the kernels."""
    if request.param == "reference":
        yield torch.device("cpu")
    else:
        with kernels() as device:
            yield device
