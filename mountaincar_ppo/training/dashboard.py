"""A TensorBoard server on the loopback interface, in a process that exits with this one."""

import json
import os
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import quote, urlencode

from mountaincar_ppo.errors import InputError, format_error
from mountaincar_ppo.processes import WorkerProcess, stop_workers
from mountaincar_ppo.runs.tensorboard import MEDIAN_TAG
from mountaincar_ppo.training.median_curves import MEDIAN_PREFIX

START_TIMEOUT_SECONDS = 60
SERVER_FLAGS = (
    "--host=127.0.0.1",
    "--port=0",  # any free port
    "--extra_data_server_flags=--host=127.0.0.1",  # for the subprocess that reads the events
    "--reload_interval=2",
    "--samples_per_plugin=scalars=100000,images=100",
)
# TensorBoard omits the charts whose tags no run has.
PINNED_TAGS = (
    MEDIAN_TAG,
    "episode/shaped_return",
    "eval/mean_reward",
    "train/approx_kl",
    "train/std",
)
# Runs get the same color if this captures the same text from their names.
ALGORITHM_PATTERN = rf"(?:{MEDIAN_PREFIX})?([^/\\]+?)(?:_seed\d+)?(?:_\d+)?$"

_dashboards: dict[Path, Dashboard] = {}


class Dashboard:
    """A running TensorBoard server. `url` opens it with the main charts pinned.

    :param log_directory: The directory to serve. It need not exist yet.
    :raises InputError: If the server does not start.
    """

    def __init__(self, log_directory: Path) -> None:
        self._worker = WorkerProcess(_serve_tensorboard, "spawn")
        try:
            self._worker.pipe.send(log_directory.absolute())
            reply = self._worker.receive(START_TIMEOUT_SECONDS)
        except EOFError, OSError:
            reply = None, f"its process exited ({self._worker.get_exit_reason()})"
        address, cause = reply or (None, f"no reply within {START_TIMEOUT_SECONDS} s")
        if not address:
            self.close()
            raise InputError(f"--tensorboard could not serve {log_directory}: {cause}")
        self.url = f"{address}?{_format_query()}#timeseries"

    @property
    def is_running(self) -> bool:
        """Whether the server's process is alive."""
        return bool(self._worker.process.is_alive())

    def wait(self) -> None:
        """Block until the server's process exits."""
        self._worker.process.join()

    def close(self) -> None:
        """Stop the server."""
        stop_workers([self._worker])


def get_or_start_dashboard(log_directory: Path) -> Dashboard:
    """Return this process's server for `log_directory`, which runs until the process exits."""
    path = log_directory.resolve()
    if path not in _dashboards or not _dashboards[path].is_running:
        _dashboards[path] = Dashboard(path)
    return _dashboards[path]


def _format_query() -> str:
    cards = [{"plugin": "scalars", "tag": tag} for tag in PINNED_TAGS]
    parameters = {
        "pinnedCards": json.dumps(cards, separators=(",", ":")),
        "runColorGroup": f"regex:{ALGORITHM_PATTERN}",
    }
    return urlencode(parameters, safe=":,/", quote_via=quote)


def _serve_tensorboard(pipe: Connection) -> None:
    """Receive the log directory, reply with `(address, error)`, and serve until stopped."""
    log_directory = pipe.recv()
    # TensorBoard's messages would interleave with the progress display.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        from tensorboard import program

        server = program.TensorBoard()
        server.configure(["tensorboard", f"--logdir={log_directory}", *SERVER_FLAGS])
        pipe.send((server.launch(), None))
    except Exception as error:
        pipe.send((None, format_error(error)))
    pipe.recv()
