import pytest


@pytest.fixture
def fake_gpu(tmp_path, monkeypatch):
    """An empty cache and an idle fake GPU. Their paths have spaces and non-ASCII letters."""
    from cutlass_backend.autotune.measure import gpu
    from cutlass_backend.process import Keeper

    folder = tmp_path / "fake gpu é"
    folder.mkdir()
    monkeypatch.setenv("FAKE_GPU", str(folder))
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(folder / "the cache"))
    monkeypatch.setattr(gpu, "_workers", Keeper(idle_seconds=1))  # a worker keeps the environment that it started in
    return folder
