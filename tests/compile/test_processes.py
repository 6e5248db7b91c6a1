"""Many ranks, signals and odd hosts, with real processes."""

import collections
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest

from cutlass_backend import config
from cutlass_backend.autotune import head_start
from cutlass_backend.autotune.measure import gpu
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.jit import pool, server
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.process import Child, Keeper
from tests.support import tuning
from tests.support.tuning import decide, inject, screened, winner

pytestmark = pytest.mark.usefixtures("fake_gpu")

ROOT = Path(__file__).parents[2]
LOGGED = """
import logging, sys
logging.basicConfig(stream=sys.stdout, format="%(message)s"); logging.getLogger("cutlass_backend").setLevel("DEBUG")
from tests.support import tuning
"""


def start(*arguments, prefix=(), **keywords):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **keywords
    )


def output(process):
    text = process.communicate(timeout=400)[0]
    assert process.returncode == 0, text
    return text


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def descendants():
    """The processes that were started under this test's environment."""
    marker, found = f"FAKE_GPU={os.environ['FAKE_GPU']}".encode(), []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [path.parent] * (marker in path.read_bytes().split(b"\0"))
    return found


def wait_until_nothing_is_left(folder):
    """The list of processes alone can miss the shell that removes a helper's folder, if it starts meanwhile."""
    wait_until(lambda: not descendants() and not any(path.is_dir() for path in folder.glob("cutlass_backend_*")))


def test_eight_ranks_build_and_tune_once_and_agree(tmp_path):
    script = tmp_path / "no main guard.py"
    script.write_text(LOGGED + 'sys.stdout.write(f"winner {tuning.winner(tuning.decide())}\\n")')
    text = output(start("-m", "torch.distributed.run", "--nproc-per-node=8", "--master-addr=127.0.0.1", script))
    assert list(collections.Counter(re.findall(r"building (\S+)", text)).values()) == [1] * 4
    assert list(collections.Counter(re.findall(r"winner (cutlass\S+)", text)).values()) == [8]
    assert len(screened()) == 3
    wait_until(lambda: not descendants())


def test_a_head_start_serves_the_first_tuning_and_is_not_taken_on_a_warm_cache(monkeypatch):
    def start_afresh():
        monkeypatch.setattr(gpu, "_workers", Keeper(idle_seconds=60))
        monkeypatch.setattr(pool, "_servers", Keeper(idle_seconds=60))
        before = set(descendants())
        head_start.take(config.current(max_candidates=1, compile_threads=8), tuning.FakeGpu())
        wait_until(lambda: not any(thread.name.endswith("warm_up") for thread in threading.enumerate()))
        return set(descendants()) - before

    def precompiled_headers():
        return [header for process in descendants() for header in process.glob("cwd/*/*.pch")]

    early = start_afresh()
    assert (len(early), len(precompiled_headers())) == (3, 2)
    decide(max_candidates=1)
    assert (set(descendants()), len(precompiled_headers())) == (early, 2)
    assert start_afresh() == set()


def test_the_helper_that_has_done_the_most_is_taken_first():
    keeper, command = Keeper(idle_seconds=60), (server.__name__, "no NVRTC")
    children = [keeper.take(*command) for _ in range(3)]
    for child, requests in zip(children, (2, 3, 1), strict=True):
        child.requests = requests
        keeper.give_back(child, *command)
    assert [keeper.take(*command).requests for _ in range(4)] == [3, 2, 1, 0]


def test_tuning_leaves_the_interpreters_switch_interval_as_it_was():
    usual = sys.getswitchinterval()
    decide(max_candidates=1)
    assert sys.getswitchinterval() == usual


def test_two_processes_never_time_at_once(tmp_path):
    """The fake worker dies if it finds another at work. The two share a GPU, but not a cache."""
    script = f"""{LOGGED}
for m in range(8):
    decision = tuning.decide(tuning.task(m=64 + m), cache_dir=sys.argv[1])
    assert not any(trial.failure for trial in decision.trials)
"""
    for process in [start("-c", script, tmp_path / name) for name in "ab"]:
        output(process)
    pids = [line["pid"] for line in screened()]
    assert (len(pids), len(set(pids))) == (48, 2)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl_c", "killed"])
@pytest.mark.parametrize("stage", ["compiling", "timing"])
def test_a_stopped_parent_leaves_no_process_and_a_sound_cache(stop, stage, fake_gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TMPDIR", str(fake_gpu))
        if stage == "compiling":
            patch.setenv("CUTLASS_BACKEND_COMPILER_LAUNCHER", """sh -c 'touch "$FAKE_GPU/screened"; sleep 1000'""")
        inject({"lean": "hang"})
        parent = start(
            "-m", tuning.__name__, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
        )
    wait_until((fake_gpu / "screened").exists)
    built = Cache(config.cache_dir).keys(Kind.BINARY)
    parent.send_signal(stop)
    parent.communicate(timeout=20)
    assert parent.returncode != 0
    wait_until_nothing_is_left(fake_gpu)
    assert all(Cache(config.cache_dir).read(Kind.BINARY, key) for key in built)
    inject({})
    assert "128x32" in winner(decide())


@pytest.mark.parametrize("then", ["answer", "raise", "write", "hang"])
def test_a_helper_that_outlives_its_parent_removes_its_folder(then, fake_gpu, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(fake_gpu))
    script = f"from cutlass_backend.process import Child; Child('tests.support.orphan').ask({then!r}, 60)"
    parent = start("-c", script)
    parent.communicate(timeout=60)
    assert parent.returncode == -signal.SIGKILL
    wait_until_nothing_is_left(fake_gpu)


@pytest.mark.parametrize(("free", "cause"), [(0, "set TMPDIR"), (4096, "set TMPDIR"), (1 << 30, "No module named")])
def test_a_helper_that_dies_with_little_room_blames_the_temporary_folder(free, cause, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=1 << 40, free=free))
    with pytest.raises(CutlassBackendError, match=cause):
        Child("no_such_module").ask(None, 60)


def test_from_a_daemon_process_and_a_notebook():
    daemon = """
import multiprocessing
def work(): print("daemon", tuning.winner(tuning.decide(max_candidates=1)))
process = multiprocessing.get_context("fork").Process(target=work, daemon=True); process.start(); process.join()
"""
    notebook = """
import asyncio, code, io
sys.modules["__main__"] = type(sys)("__main__"); sys.stderr = io.StringIO()
async def cell(): print("notebook", tuning.winner(tuning.decide(tuning.task(m=640), max_candidates=1)))
asyncio.run(cell())
"""
    text = output(start("-c", LOGGED + daemon + notebook))
    assert re.findall(r"^(daemon|notebook) cutlass_backend_lean", text, re.MULTILINE) == ["daemon", "notebook"]


def in_mount_namespace(commands):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    return [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'C="$CUTLASS_BACKEND_CACHE_DIR"; mkdir -p "$C" && {commands} && exec "$@"',
        "sh",
    ]


def test_a_read_only_cache_serves_what_it_has():
    expected = winner(decide())
    script = (
        LOGGED + "print('winners', tuning.winner(tuning.decide()), tuning.winner(tuning.decide(tuning.task(m=64))))"
    )
    text = output(start("-c", script, prefix=in_mount_namespace('mount --bind -o ro "$C" "$C"')))
    assert (f"winners {expected} None" in text, text.count("Read-only file system")) == (True, 1), text


def test_a_full_cache_costs_one_warning():
    text = output(
        start(
            "-c",
            LOGGED + "print('winner', tuning.winner(tuning.decide()))",
            prefix=in_mount_namespace('mount -t tmpfs -o size=64k none "$C"'),
        )
    )
    assert ("winner None" in text, text.count("No space left")) == (True, 1), text


COMPILE = """
import torch, cutlass_backend
from cutlass_backend.autotune import head_start
from cutlass_backend.inductor.graph_pass import FusionPass
options = cutlass_backend.config.current()
assert FusionPass(options).uuid()
head_start.take(options, tuning.FakeGpu())
decision = tuning.decide()
print("decided", decision.variant, decision.cacheable, decision.reason)
"""


@pytest.mark.parametrize("closed", ["..", "v1/decisions", "v1/binaries"])
def test_a_cache_that_cannot_be_read_leaves_the_gemm_to_inductor(closed, fake_gpu, monkeypatch):
    cache_dir = fake_gpu / "another user" / "cache"
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(cache_dir))
    for kind in Kind:
        (cache_dir / "v1" / kind.value).mkdir(parents=True)
    folder = (cache_dir / closed).resolve()
    folder.chmod(0)
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    try:
        text = output(start("-c", LOGGED + COMPILE, prefix=unprivileged))
    finally:
        folder.chmod(0o700)
    assert f"decided None False cannot read the cache at {cache_dir} (Permission denied)" in text


@pytest.mark.parametrize("room", ["size=4k", "size=1m,nr_inodes=3"])
def test_a_full_temporary_folder_leaves_the_gemm_to_inductor(room, fake_gpu, monkeypatch):
    (fake_gpu / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(fake_gpu / "tmp"))
    text = output(start("-c", LOGGED + COMPILE, prefix=in_mount_namespace(f'mount -t tmpfs -o {room} none "$TMPDIR"')))
    assert re.search("decided None False cannot write to the temporary folder .*set TMPDIR", text), text
    assert Cache(config.cache_dir).keys(Kind.DECISION) == []


def test_an_exclusive_process_gpu_is_named_as_the_cause(monkeypatch, caplog):
    monkeypatch.setenv("FAKE_GPU_START_FAILURE", "CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    decision = decide(max_candidates=1)
    assert (decision.variant, decision.cacheable) == (None, False)
    assert "exclusive-process compute mode" in decision.reason
    assert "nvidia-smi -c DEFAULT" in caplog.text


def test_a_cache_that_is_deleted_while_tuning():
    parent = start("-m", tuning.__name__)
    wait_until(lambda: Cache(config.cache_dir).keys(Kind.BINARY))
    shutil.rmtree(config.cache_dir, ignore_errors=True)
    assert re.search(r"winner cutlass_backend_lean|run on Inductor: cannot write", output(parent))
    assert winner(decide())
