"""Shared arguments and exit statuses. It imports no large library, so that `--help` is fast."""

import argparse
import gc
import os
import shlex
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import psutil

from mountaincar_ppo import streams
from mountaincar_ppo.errors import InputError, TrainingError
from mountaincar_ppo.signals import repeat_signal, set_stop_handler
lazy from mountaincar_ppo.config.argument_parsers import PARSERS

STOP_TIMEOUT_SECONDS = 4.5


class StopSignal(BaseException):
    """Raised in the main thread on SIGINT or SIGTERM."""


def run_command(command: Callable[[], int]) -> int:
    """Call `command` with signal handlers installed, and print expected errors without a traceback.

    :param command: Runs the command and returns its exit status.
    :return: That status; or 1 for a failed run or an OS error, 2 for invalid input, and 130 or 143
        after a signal.
    """
    signals: list[int] = []
    descendants: list[Any] = []  # Listed at the signal, because exiting workers orphan theirs.

    def handle_stop_signal(signal_number: int) -> None:
        signals.append(signal_number)
        if len(signals) == 1:
            # A library may catch the exception. A forced exit is safe, as writes are atomic.
            timer = threading.Timer(
                STOP_TIMEOUT_SECONDS, _force_exit, [128 + signal_number, descendants]
            )
            timer.daemon = True
            timer.start()
            descendants.extend(_list_descendants())
            raise StopSignal

    def handle_unraisable(unraisable: Any) -> None:
        # Python discards an exception in a finalizer or a weakref callback, so signal again.
        if unraisable.exc_type is StopSignal:
            repeat_signal(signals[0])
            signals.clear()
        else:
            sys.__unraisablehook__(unraisable)

    streams.configure_standard_streams()
    sys.unraisablehook = handle_unraisable
    set_stop_handler(handle_stop_signal)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting idle threads costs time
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")  # Nothing else limits Apple's BLAS.
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    # Imports make many objects and little garbage. Collecting less often shortens start-up.
    gc.set_threshold(50_000)
    try:
        return command()
    except BaseException as error:
        if signals:  # an import in progress may have turned `StopSignal` into another exception
            _kill_descendants(descendants)
            return 128 + signals[0]
        if not isinstance(error, InputError | TrainingError | OSError):
            raise
        sys.unraisablehook = lambda _: None  # Hide errors from partly initialized objects.
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    finally:
        # Not collecting at all shortens the exit, but torch's Triton would then report leaks.
        if "torch" not in sys.modules:
            gc.freeze()


def _list_descendants() -> list[Any]:
    return list(psutil.Process().children(recursive=True))


def _kill_descendants(earlier_descendants: list[Any]) -> None:
    """Kill the processes that remain after a stop, such as an unclosed simulator."""
    for process in [*earlier_descendants, *_list_descendants()]:
        with suppress(psutil.Error):
            process.kill()


def _force_exit(status: int, descendants: list[Any]) -> None:
    _kill_descendants(descendants)
    os._exit(status)


def get_keyword_arguments(args: argparse.Namespace, *excluded: str) -> dict[str, Any]:
    """Convert the given flags, except `excluded`, to keyword arguments of the Python API."""
    keywords = {}
    for name, value in vars(args).items():
        if value is None or name in excluded:
            continue
        if name in PARSERS and isinstance(value, list):
            value = PARSERS[name](value)
        keywords[name] = value
    return keywords


def format_command(command: str, *arguments: object) -> str:
    """Format a shell command, as a script or an installed entry point like the current one."""
    script = Path(sys.argv[0])
    prefix = ["python", str(script.with_name(f"{command}.py"))]
    if script.suffix != ".py":
        prefix = [f"mountaincar-{command}"]
    return shlex.join([*prefix, *map(str, arguments)])


def format_tensorboard_command(log_folder: Path) -> str:
    # Without the last flag, TensorBoard downsamples each curve to 1,000 points.
    return shlex.join(
        ["tensorboard", "--logdir", str(log_folder), "--samples_per_plugin", "scalars=100000"]
    )


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env", metavar="ID", help="a Gymnasium id or module:Id (default: Mountain Car)"
    )
    parser.add_argument(
        "--hyperparams", nargs="+", action="extend", metavar="KEY:VALUE", help="override settings"
    )
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        metavar="KEY:VALUE",
        help="arguments of the environment's constructor",
    )
    parser.add_argument(
        "--conf-file",
        type=Path,
        metavar="FILE",
        help="a presets file or an RL Zoo file (default: hyperparams.yml)",
    )


def add_vec_env_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--vec-env`."""
    parser.add_argument(
        "--vec-env",
        choices=("dummy", "subproc"),
        help="step the sub-environments in one process or in several (default: dummy, except for"
        " Gymnasium's Box2D and MuJoCo environments)",
    )


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="run the code that a saved run names")


def add_log_folder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--log-folder",
        type=Path,
        default=Path("logs"),
        metavar="DIR",
        help="the log directory (default: logs)",
    )


def add_jobs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="concurrent runs (default: one per core, or 1 with a custom environment or wrapper)",
    )


def add_executor_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs_argument(parser)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="send the runs to a Dask cluster")
