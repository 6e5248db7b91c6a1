import os

import pytest
import torch

import cutlass_backend

# Inductor would spend half a minute on each new cache to find the CPU's vector instructions. It reads this on import.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_configure(config):
    config.addinivalue_line("markers", "any_gpu: runs on any card that has bfloat16, and not on Hopper alone")


def pytest_collection_modifyitems(items):
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    for item in (item for item in items if item.path.parent.name == "gpu"):
        family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
        if family == "sm80" or item.get_closest_marker("any_gpu"):
            item.add_marker(pytest.mark.skipif(capability < (8, 0), reason="needs a GPU of sm_80 or later"))
        else:
            item.add_marker(pytest.mark.skipif(capability != (9, 0), reason="needs a Hopper GPU"))


@pytest.fixture(scope="session", autouse=True)
def session_caches(tmp_path_factory):
    """Keeps tests out of the user's caches. Set the variables to keep builds from one run to the next."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ.setdefault("CUTLASS_BACKEND_CACHE_DIR", str(shared / "cutlass_backend"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared / "inductor")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    cutlass_backend.report(clear=True)
    cutlass_backend.errors._warned.clear()
    yield
    cutlass_backend.disable()
