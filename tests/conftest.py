import os

import pytest
import torch

import cutlass_backend


def pytest_collection_modifyitems(items):
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    for item in items:
        if item.path.parent.name == "gpu" and not hopper:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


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
