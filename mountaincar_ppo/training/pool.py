"""The scheduling loop for jobs, and the pool of local worker processes.

Each worker has its own pipe. With a shared queue, a worker that is killed while it holds the
queue's lock would block all others.
"""

import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any, NamedTuple

from mountaincar_ppo import processes
from mountaincar_ppo.processes import POLL_INTERVAL, WorkerCrashedError, WorkerProcess
from mountaincar_ppo.runs.code_version import get_source_mtimes

MAX_WAIT_SECONDS = 1.0  # A longer wait means that this process was suspended.
MAX_CACHED_WORKERS = 4

_IMPORTED_MTIMES = get_source_mtimes()
# Idle spawned workers, with the source that they imported. Starting one takes seconds with torch.
_cached_workers: deque[tuple[WorkerProcess, object]] = deque()


class JobResult(NamedTuple):
    """The return value of a job, or the reason that it has none."""

    result: Any = None
    exit_reason: str | None = None  # the signal or exit status that ended its process
    cancel_reason: str | None = None


class Job:
    """A function to call in a worker. The methods run in the calling process.

    :param work: Called in the worker with a pipe to the caller.
    """

    needs_new_process = False  # It modifies its process, so no other job may use that.
    needs_clean_worker = False  # It forks to run the user's code, which the caller may have run.
    imports_torch = False

    def __init__(self, work: Callable[[Connection], Any]) -> None:
        self.work = work

    def handle_message(self, message: Any) -> None:
        """Process a message that `work` has sent."""

    def get_cancel_reason(self, wait_seconds: float) -> str | None:
        """Return a reason to cancel the job, or None. Called after each wait."""
        return None


class Pool[Handle](ABC):
    """Runs jobs concurrently. A `Handle` refers to a running job."""

    has_explicit_size = True  # The user has asked for concurrency, with --jobs or --scheduler.

    @property
    @abstractmethod
    def size(self) -> int:
        """The maximum number of concurrent jobs."""

    def get_cores_per_job(self, n_jobs: int) -> int:
        """Return the number of cores that each of `n_jobs` jobs may use."""
        return 1

    def run[AnyJob: Job](
        self,
        jobs: Iterable[AnyJob],
        on_end: Callable[[AnyJob, JobResult], None],
        on_wait: Callable[[list[AnyJob]], None] = lambda _: None,
        sequential: bool = False,
    ) -> None:
        """Run every job to its end.

        :param jobs: The jobs, in the order in which they start.
        :param on_end: Called with each job and its result.
        :param on_wait: Called with the running jobs, several times per second.
        :param sequential: Whether to run only one job at a time.
        """
        pending = deque(jobs)
        running: dict[Handle, AnyJob] = {}
        try:
            with self._forward_suspend_signal(running):
                while pending or running:
                    while pending and len(running) < (1 if sequential else self.size):
                        job = pending.popleft()
                        running[self._start_job(job)] = job
                    on_wait(list(running.values()))
                    start_time = monotonic()
                    self._wait_for_jobs(list(running))
                    wait_seconds = min(monotonic() - start_time, MAX_WAIT_SECONDS)
                    for handle, job in list(running.items()):
                        if result := self._poll_job(handle, job, wait_seconds):
                            del running[handle]
                            on_end(job, result)
        finally:
            self._stop_jobs(running)

    @abstractmethod
    def close(self) -> None:
        """Release the workers."""

    @abstractmethod
    def _start_job(self, job: Any) -> Handle: ...

    @abstractmethod
    def _wait_for_jobs(self, handles: Sequence[Handle]) -> None:
        """Block until a job may have sent a message, or for a short interval."""

    @abstractmethod
    def _poll_job(self, handle: Handle, job: Any, wait_seconds: float) -> JobResult | None: ...

    @abstractmethod
    def _stop_jobs(self, running: dict[Handle, Any]) -> None: ...

    def _forward_suspend_signal(self, handles: Iterable[Handle]) -> AbstractContextManager[None]:
        return nullcontext()


class LocalPool(Pool[WorkerProcess]):
    """A pool that reuses its worker processes, so that each imports the libraries only once.

    :param size: The maximum number of concurrent jobs. The default is one per core.
    :param start_method: "fork" or "spawn". The default is to fork where that is safe.
    """

    def __init__(self, size: int | None = None, start_method: str | None = None) -> None:
        self.has_explicit_size = size is not None
        self._size = size or processes.count_cores()
        self._start_method = start_method or processes.get_start_method()
        self._source_mtimes = get_source_mtimes()
        self._idle: list[WorkerProcess] = []

    @property
    def size(self) -> int:
        """The maximum number of concurrent jobs."""
        return self._size

    def get_cores_per_job(self, n_jobs: int) -> int:
        """Return an equal part of the cores for each concurrent job."""
        return max(1, processes.count_cores() // min(self._size, n_jobs))

    def close(self) -> None:
        """Stop the workers, except for a few spawned ones that the next pool can reuse."""
        excess_workers = []
        for worker in self._idle:
            if worker.start_method == "spawn" and len(_cached_workers) < MAX_CACHED_WORKERS:
                _cached_workers.append((worker, self._source_mtimes))
            else:
                excess_workers.append(worker)
        processes.stop_workers(excess_workers)
        self._idle = []

    def _start_job(self, job: Job) -> WorkerProcess:
        if job.needs_new_process:
            worker = WorkerProcess(_serve_jobs, self._start_method)
        else:
            start_method = self._select_start_method(job)
            worker = self._pop_idle_worker(job, start_method) or WorkerProcess(
                _serve_jobs, start_method
            )
            worker.has_torch |= job.imports_torch
        with suppress(OSError):  # `_poll_job` reports a worker that has exited.
            worker.pipe.send(job.work)
        return worker

    def _select_start_method(self, job: Job) -> str:
        """Select "spawn" where a fork would inherit the user's code, CUDA or edited modules."""
        is_edited = self._source_mtimes != _IMPORTED_MTIMES
        if job.needs_clean_worker or "torch" in sys.modules or is_edited:
            return "spawn"
        return self._start_method

    def _pop_idle_worker(self, job: Job, start_method: str) -> WorkerProcess | None:
        """Return a worker that has been started by `start_method` or "spawn", which is as safe."""
        while _cached_workers:
            worker, source_mtimes = _cached_workers.popleft()
            if source_mtimes == self._source_mtimes:
                self._idle.append(worker)
            else:
                processes.stop_workers([worker])
        for worker in sorted(self._idle, key=lambda each: each.has_torch != job.imports_torch):
            # With torch loaded, the exit of each forked subprocess takes half a second longer.
            is_slow = worker.has_torch and job.needs_clean_worker and not job.imports_torch
            is_safe = worker.start_method in (start_method, "spawn")
            if is_safe and worker.process.is_alive() and not is_slow:
                self._idle.remove(worker)
                return worker
        return None

    def _wait_for_jobs(self, handles: Sequence[WorkerProcess]) -> None:
        with suppress(OSError):  # On Windows, the pipe of an exited worker raises.
            wait([worker.pipe for worker in handles], POLL_INTERVAL)

    def _poll_job(self, handle: WorkerProcess, job: Job, wait_seconds: float) -> JobResult | None:
        result = _read_messages(handle, job)
        if not result and (reason := job.get_cancel_reason(wait_seconds)):
            result = JobResult(cancel_reason=reason)
        if not result:
            return None
        if result.exit_reason or result.cancel_reason or job.needs_new_process:
            processes.stop_workers([handle])
            handle.pipe.close()
        else:
            self._idle.append(handle)
        return result

    def _stop_jobs(self, running: dict[WorkerProcess, Job]) -> None:
        processes.stop_workers(list(running))

    def _forward_suspend_signal(
        self, handles: Iterable[WorkerProcess]
    ) -> AbstractContextManager[None]:
        return processes.forward_suspend_signal(handles)


def _read_messages(worker: WorkerProcess, job: Job) -> JobResult | None:
    while True:
        try:
            message = worker.receive()
        except EOFError:
            return JobResult(exit_reason=worker.get_exit_reason())
        if message is None or isinstance(message, JobResult):
            return message
        job.handle_message(message)


def _serve_jobs(pipe: Connection) -> None:
    _cached_workers.clear()  # A fork inherits its parent's.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    while True:
        work = pipe.recv()
        try:
            result = JobResult(work(pipe))
        except WorkerCrashedError as error:
            result = JobResult(exit_reason=str(error))
        print(end="", flush=True)  # Flush what the user's code has printed.
        pipe.send(result)
