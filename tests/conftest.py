import gc
import importlib.util
import os

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.repair()
        interpreter.speed_up()

from tests.sides import kernels

torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, and every full collection would walk through it


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "kernel"])
def device(request):
    """Runs a test twice: on the references, and on the kernels."""
    if request.param == "reference":
        yield torch.device("cpu")
    else:
        with kernels() as device:
            yield device
