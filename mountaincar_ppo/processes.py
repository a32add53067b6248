"""Worker processes that exit on request or with their parent, together with their descendants."""

import atexit
import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from mountaincar_ppo.signals import set_stop_handler
from mountaincar_ppo.streams import configure_standard_streams

# In seconds.
CLOSE_TIMEOUT = 2.5  # from SIGTERM to SIGKILL
EXIT_TIMEOUT = 30.0  # for the threads and `atexit` handlers of the user's code
POLL_INTERVAL = 0.1
HAS_PROCESS_GROUPS = os.name == "posix"
# For a process that has run neither the user's code nor CUDA, and so is safe to fork.
CLEAN_START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_START_LOCK = threading.Lock()


class WorkerCrashedError(Exception):
    """A worker exited without a result. The message is its signal or exit status."""


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def get_start_method() -> str:
    """Return "fork" on Linux, unless the user has selected "spawn".

    No other method counts as a choice: any library that creates a lock sets Python's default.
    """
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        return "spawn"
    return CLEAN_START_METHOD


class WorkerProcess:
    """A process that runs `serve` on the other end of `pipe`.

    :param serve: Called in the new process with its end of the pipe.
    :param start_method: "fork" or "spawn". Neither imports the caller's `__main__` again.
    :param new_group: Whether to start a process group, so that signals also reach its descendants.
    :param finalize: Whether a fork finalizes the interpreter at exit, which flushes open files.
        Set it only if the parent has no buffered data, which would be written twice.
    """

    def __init__(
        self,
        serve: Callable[[Connection], None],
        start_method: str,
        new_group: bool = True,
        finalize: bool = False,
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.start_method = start_method
        self.has_torch = False  # Whether a job has imported it.
        self.pipe, child_connection = context.Pipe()
        arguments = serve, child_connection, start_method, new_group, finalize
        self.process = context.Process(target=_run_worker, args=arguments, daemon=True)
        if start_method == "spawn":
            _spawn_without_main(self.process)
        else:
            self.process.start()
        child_connection.close()

    def receive(self, timeout: float = 0.0) -> Any:
        """Return the next message, or None after `timeout` seconds.

        :raises EOFError: If the process has exited.
        """
        # Its descendants may hold the pipe open, so the pipe alone does not show an exit.
        was_alive = self.process.is_alive()
        try:
            if self.pipe.poll(timeout):
                return self.pipe.recv()
        except OSError:  # Windows raises this once the other end is closed.
            raise EOFError from None
        if not was_alive:
            raise EOFError
        return None

    def get_exit_reason(self) -> str:
        """Return the signal or exit status that ended the process."""
        self.process.join(POLL_INTERVAL)  # The pipe closes just before the process exits.
        stop_workers([self])
        code = self.process.exitcode
        return str(signal.strsignal(-code) if code < 0 else code)

    def signal_group(self, number: int) -> None:
        """Send a signal to the process and its descendants."""
        with suppress(OSError):
            os.killpg(self.process.pid, number)


def stop_workers(workers: Sequence[WorkerProcess]) -> None:
    """Send SIGTERM so that the workers close their environments, then kill what remains."""
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + CLOSE_TIMEOUT
    while any(worker.process.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.001)
    for worker in workers:
        if HAS_PROCESS_GROUPS:
            worker.signal_group(signal.SIGKILL)
        worker.process.kill()
        worker.process.join()


def call_in_subprocess[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in a child of this worker, and return its result once the child has exited.

    The worker itself never imports the user's code, so each call imports it again.

    :raises WorkerCrashedError: If the child exits without a result.
    """
    gc.freeze()  # The child's collections then skip the preloaded libraries.
    serve = partial(_send_result, function)
    child = WorkerProcess(serve, CLEAN_START_METHOD, new_group=False, finalize=True)
    try:
        while (message := child.receive(POLL_INTERVAL)) is None:
            pass
        child.process.join(EXIT_TIMEOUT)
    except EOFError:
        raise WorkerCrashedError(child.get_exit_reason()) from None
    finally:
        stop_workers([child])
        _terminate_descendants()
    result: Result = message[0]
    return result


@contextmanager
def forward_suspend_signal(workers: Iterable[WorkerProcess]) -> Iterator[None]:
    """Forward Ctrl-Z to `workers`: the terminal signals only the foreground process group."""

    def suspend(*_: object) -> None:
        for worker in workers:
            worker.signal_group(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        for worker in workers:
            worker.signal_group(signal.SIGCONT)

    if not HAS_PROCESS_GROUPS or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous_handler)


def _spawn_without_main(process: Any) -> None:
    """Start `process` with `__main__` hidden, so that the caller's script needs no guard."""
    with _START_LOCK:
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main_module


def _send_result(function: Callable[[], Any], pipe: Connection) -> None:
    pipe.send((function(),))  # In a tuple, because `receive` returns None for a timeout.


def _terminate_descendants() -> None:
    """Send SIGTERM to the rest of this worker's process group, such as an unclosed simulator."""
    if HAS_PROCESS_GROUPS and os.getpgrp() == os.getpid():
        previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
        signal.signal(signal.SIGTERM, previous_handler)


def _run_worker(
    serve: Callable[[Connection], None],
    pipe: Connection,
    start_method: str,
    new_group: bool,
    finalize: bool,
) -> None:
    def handle_stop_signal(_signal_number: int) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # A second signal must not abort `close`.
        sys.exit(1)

    if start_method == "spawn":  # It exits normally in any case, and has new standard streams.
        finalize = False
        configure_standard_streams()
    set_stop_handler(handle_stop_signal)
    if HAS_PROCESS_GROUPS and new_group:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It may still print to the terminal.
    multiprocessing.current_process().daemon = False  # An environment may start processes.
    threading.Thread(target=_exit_with_parent, args=[new_group], daemon=True).start()
    if finalize:  # `multiprocessing` has removed these exit handlers from the fork.
        atexit.register(logging.shutdown)
        atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]
    status = 0
    try:
        serve(pipe)
    except EOFError, BrokenPipeError:
        pass
    except SystemExit:
        status = 1
    if finalize:  # `multiprocessing` ends a fork with `os._exit`, which flushes nothing.
        gc.unfreeze()  # A file in a reference cycle is flushed only if it is collected.
        ctypes.pythonapi.Py_Exit(status)
    sys.exit(status)


def _exit_with_parent(new_group: bool) -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(CLOSE_TIMEOUT)
    if new_group:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
