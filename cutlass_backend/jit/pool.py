"""Builds jobs into the cache on a thread pool, each distinct one once."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cutlass_backend.errors import ChildError, CutlassBackendError, log
from cutlass_backend.jit import diagnosis, server, toolchain
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.jit.job import Job
from cutlass_backend.jit.progress import Progress
from cutlass_backend.kernels.spec import Binary, KernelSpec
from cutlass_backend.options import Options
from cutlass_backend.process import Child, Keeper

_servers = Keeper(idle_seconds=60)


@dataclass(frozen=True)
class Build:
    key: str
    name: str
    seconds: float


def free_gigabytes() -> int:
    """Memory that builds may use: the machine's, or the container's if that is less."""
    fields = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    free = int(fields["MemAvailable"]) * 1024
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or no limit
        stat = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - int(stat["anon"]))
    return free // 10**9


def _threads(options: Options) -> int:
    return options.compile_threads or len(os.sched_getaffinity(0))


def _server_command(tools: toolchain.Toolchain) -> tuple[str, str]:
    """A server can load only one NVRTC, so toolchains do not share servers."""
    return server.__name__, str(tools.nvrtc.library)


def warm_up(job: Job, servers: int, options: Options) -> None:
    """Has servers precompile the job's header in the background, on three quarters of the build threads at most."""
    tools = toolchain.find(options)
    request, command = job.request(tools, options, precompile_header=True), _server_command(tools)

    def run(child: Child) -> None:
        with contextlib.suppress(CutlassBackendError):  # a real build will tell the cause
            child.ask(request, options.compile_timeout)
            _servers.give_back(child, *command)

    count = min(servers, _threads(options) * 3 // 4, free_gigabytes() // job.gigabytes)
    for child in [_servers.take(*command) for _ in range(count)]:
        threading.Thread(target=run, args=[child], name="cutlass_backend_warm_up", daemon=True).start()


class Pool:
    """A context manager. Leaving it abandons the builds that are still running."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.cache = Cache(options.cache_dir)
        self.toolchain = toolchain.find(options)
        self._threads = _threads(options)
        self._executor = ThreadPoolExecutor(self._threads, thread_name_prefix="cutlass_backend_build")
        self._futures: dict[Job, Future[Build]] = {}
        self._gigabytes = free_gigabytes()
        self._busy: dict[Child, int] = {}  # with the memory that each may use
        self._changed = threading.Condition()
        self._closed = False
        self.progress = Progress(options.progress)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            for child in self._busy:
                child.interrupt()
            self._changed.notify_all()
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.progress.close()

    def submit(self, job: Job) -> Future[Build]:
        with self._changed:
            if job not in self._futures:
                self.progress.count(kernels=1)
                self._futures[job] = self._executor.submit(self._build, job)
                self._futures[job].add_done_callback(lambda _: self.progress.count(built=1))
            return self._futures[job]

    def start(self, spec: KernelSpec) -> Future[Build]:
        """Submits a kernel, and the library that launches it."""
        job = Job.kernel(spec)
        self.submit(job.library)
        return self.submit(job)

    def binary(self, spec: KernelSpec) -> Binary:
        """Waits for both."""
        return Binary(spec, self.start(spec).result().key, self.submit(Job.kernel(spec).library).result().key)

    def _find(self, key: str, job: Job) -> Build | None:
        if self.cache.read(Kind.BINARY, key) is None:
            return None
        return self.cache.load(Kind.BUILD, key, Build) or Build(key, job.name, 0.0)

    def _build(self, job: Job) -> Build:
        key = job.key(self.toolchain, self.options)
        if build := self._find(key, job):
            return build
        self.progress.start_lines()
        with self.cache.lock(key):
            if build := self._find(key, job):
                return build
            with self._server(job.gigabytes) as child:
                log.debug("building %s as %s", job.name, key)
                start = time.monotonic()
                # Precompiling the header costs this build about as much as it saves each of the server's later ones.
                more_to_come = child.requests > 0 or len(self._futures) > self._threads
                self._compile(job, child, precompile_header=more_to_come)
                build = Build(key, job.name, round(time.monotonic() - start, 2))
                self.cache.store(Kind.BUILD, key, build)
                self.cache.write(Kind.BINARY, key, (child.scratch / server.OUTPUT).read_bytes())
            log.debug("built %s in %.1f s", job.name, build.seconds)
            return build

    def _compile(self, job: Job, child: Child, precompile_header: bool) -> None:
        def ask(each: Job) -> diagnosis.Outcome:
            request = each.request(self.toolchain, self.options, precompile_header)
            status, messages = child.ask(request, self.options.compile_timeout)
            return status, messages

        outcome = ask(job)
        if outcome[0]:
            raise diagnosis.explain(job.compiler(self.toolchain), job.arch, outcome, lambda: ask(job.probe))

    @contextlib.contextmanager
    def _server(self, gigabytes: int) -> Iterator[Child]:
        """A compile server, once there is memory for its build. One build may always run."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy or sum(self._busy.values()) + gigabytes <= self._gigabytes)
            if self._closed:
                raise ChildError("the build was abandoned")
            child = _servers.take(*_server_command(self.toolchain))
            self._busy[child] = gigabytes
        try:
            yield child
        finally:
            with self._changed:
                del self._busy[child]
                self._changed.notify_all()
                if self._closed:
                    child.close()
            _servers.give_back(child, *_server_command(self.toolchain))
