"""A pool that trains runs on a Dask cluster, without a shared file system.

Each run directory is serialized to the worker and back. The worker trains in a child process,
because Dask retries every task of a dead worker elsewhere: a run that crashed the worker itself
would also make other runs fail.
"""

import logging
import multiprocessing
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

lazy from distributed import Event

from mountaincar_ppo import processes
from mountaincar_ppo.errors import InputError, format_error
from mountaincar_ppo.runs.file_utils import LOCK, PARTIAL, write_atomically
from mountaincar_ppo.runs.run import CHECKPOINT, ERROR, FAILURE, SUMMARY, Run
from mountaincar_ppo.training.pool import JobResult, LocalPool, Pool
from mountaincar_ppo.training.worker import RunPayload, TrainingJob

# In seconds.
CONNECT_TIMEOUT = 5
SHUTDOWN_TIMEOUT = processes.CLOSE_TIMEOUT + 1
POLL_INTERVAL = 0.02

_TRAINING_LOCK = threading.Lock()  # One run at a time on a multithreaded Dask worker.


class DaskPool(Pool[Any]):
    """A pool with one running job per Dask worker. Dask reschedules the job of a dead worker.

    :param address: The scheduler's address.
    :raises InputError: If Dask is not installed, or the scheduler is unreachable.
    """

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError(
                '--scheduler needs Dask: run `pip install ".[cluster]"` in the clone'
            ) from None
        # A lost connection fails each run with its cause; Dask's own log adds only a traceback.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            self._client: Any = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        self._stop_event_name = f"stop-{uuid.uuid4()}"
        self._size = 1

    @property
    def size(self) -> int:
        if self._client.status == "running":
            with suppress(Exception):  # If the connection is lost, `_start_job` reports it.
                self._size = len(self._client.nthreads(callback_timeout=CONNECT_TIMEOUT)) or 1
        return self._size

    def close(self) -> None:
        self._client.close()

    def _start_job(self, job: TrainingJob) -> Any:
        try:
            arguments = pack_run(job.run), job.payload, self._stop_event_name
            return self._client.submit(_train_packed_run, *arguments, pure=False)
        except Exception as error:  # The connection to the scheduler is lost.
            failed_future: Future[None] = Future()
            failed_future.set_exception(error)
            return failed_future

    def _wait_for_jobs(self, handles: Sequence[Any]) -> None:
        time.sleep(POLL_INTERVAL)

    def _poll_job(self, handle: Any, job: TrainingJob, wait_seconds: float) -> JobResult | None:
        """Return the job's result if it has ended, after updating the local run directory."""
        if not handle.done():
            # A task submitted while Dask tries to reconnect never completes.
            is_connected = self._client.status == "running"
            return (
                None
                if is_connected
                else JobResult(cancel_reason="lost the connection to the scheduler")
            )
        try:
            result: tuple[dict[str, bytes], JobResult] = handle.result()
            files, job_result = result
            with job.run.lock():
                if not job.run.finished:
                    unpack_run(files, job.run)
        except Exception as error:
            return JobResult(cancel_reason=format_error(error))
        return job_result

    def _stop_jobs(self, running: dict[Any, TrainingJob]) -> None:
        """Stop the remote jobs, and fetch their files until `SHUTDOWN_TIMEOUT`."""
        if not running:
            return
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT
        with suppress(Exception):
            Event(self._stop_event_name, self._client).set()
        while running and time.monotonic() < deadline:
            self._wait_for_jobs(list(running))
            for handle, job in list(running.items()):
                if self._poll_job(handle, job, POLL_INTERVAL):
                    del running[handle]


class _StoppableJob(TrainingJob):
    stop_event: Any

    def get_cancel_reason(self, wait_seconds: float) -> str | None:
        return "stopped" if self.stop_event.is_set() else None


def _train_packed_run(
    files: dict[str, bytes], payload: RunPayload, stop_event_name: str
) -> tuple[dict[str, bytes], JobResult]:
    """Train a serialized run on a Dask worker, and return its files and result."""
    # A nanny starts its worker as a daemon, which cannot have child processes.
    multiprocessing.current_process().daemon = False
    with _TRAINING_LOCK, tempfile.TemporaryDirectory() as directory:
        run = Run(Path(directory))
        unpack_run(files, run)
        job = _StoppableJob(run, payload)
        job.stop_event = Event(stop_event_name)
        job_results = []
        with closing(LocalPool(1, "spawn")) as pool:  # A process with threads cannot safely fork.
            pool.run([job], on_end=lambda _, job_result: job_results.append(job_result))
        return pack_run(run), job_results[0]


def pack_run(run: Run) -> dict[str, bytes]:
    """Return the contents of every file of `run`, in subdirectories too, by relative path."""
    files = {}
    for path in run.path.rglob("*"):
        if path.is_file() and not path.is_symlink() and path.name not in (LOCK, PARTIAL):
            files[path.relative_to(run.path).as_posix()] = path.read_bytes()
    return files


def unpack_run(files: dict[str, bytes], run: Run) -> None:
    """Update the directory of `run` from the result of `pack_run`, in a crash-safe order."""
    # These two files imply that the others are complete, so they are written last.
    marker_names = [name for name in (CHECKPOINT, SUMMARY) if name in files]
    for name in [*sorted(files.keys() - marker_names), *marker_names]:
        path = run.path / name
        if not path.parent.resolve().is_relative_to(run.path.resolve()):
            raise InputError(f"{path} is outside the run directory {run.path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, files[name])
    for name in {CHECKPOINT, ERROR, FAILURE} - files.keys():
        (run.path / name).unlink(missing_ok=True)
