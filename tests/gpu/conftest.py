import pytest
import torch


@pytest.fixture(autouse=True)
def on_the_gpu():
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
