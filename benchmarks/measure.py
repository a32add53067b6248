"""Timing of whole commands, and Markdown tables of the results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from mountaincar_ppo.runs.discovery import find_runs

ROOT = Path(__file__).parents[1]
# These make OpenBLAS use an older, slower kernel.
EXCLUDED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class Timing(NamedTuple):
    """The measurements of one command. Times are in seconds."""

    total: float
    megabytes: float  # the peak over the process and its children, with shared pages counted once
    output: str
    train: float = float("nan")


def time_command(
    command: Sequence[object], n_cores: int = 1, memory: bool = False, **variables: str
) -> Timing:
    """Run a command on the first `n_cores` cores. Measuring `memory` slows it slightly."""
    environment = {key: os.environ[key] for key in os.environ.keys() - EXCLUDED_VARIABLES}
    cores = sorted(os.sched_getaffinity(0))[:n_cores]
    with tempfile.TemporaryFile("w+") as output:
        start_time, peak_bytes = time.perf_counter(), 0
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=environment | variables,
            stdout=output,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                processes = [parent, *parent.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(p.memory_full_info().pss for p in processes))
            time.sleep(0.05)
        if status := process.wait():
            raise subprocess.CalledProcessError(status, str(command))
        seconds = time.perf_counter() - start_time
        output.seek(0)
        return Timing(seconds, peak_bytes / 1e6, output.read())


def get_command_line(name: str, *arguments: object) -> list[str]:
    """Return the command line that runs the script `name`."""
    return [sys.executable, f"{name}.py", *map(str, arguments)]


def time_training(*arguments: object, **options: Any) -> Timing:
    """Time train.py in a temporary log directory. `train` is that of its first run."""
    with tempfile.TemporaryDirectory() as directory:
        timing = time_command(get_command_line("train", *arguments, "-f", directory), **options)
        return timing._replace(train=find_runs(Path(directory))[0].summary.train_seconds)


def time_peer(
    python: str, name: str, env: str, settings: dict[str, Any], n_cores: int = 1, **variables: str
) -> Timing:
    """Time a module of `benchmarks.peers`, which prints its training time as JSON."""
    command = [python, "-m", f"benchmarks.peers.{name}", env, json.dumps(settings)]
    timing = time_command(command, n_cores, False, **variables)
    return timing._replace(train=json.loads(timing.output.splitlines()[-1])["train"])


def format_range(values: Iterable[float], unit: str = "") -> str:
    """Format the median, and the range if there is more than one value."""
    ordered = sorted(values)
    extremes = f" ({ordered[0]:.2f}–{ordered[-1]:.2f})" if len(ordered) > 1 else ""
    return f"{median(ordered):.2f}{unit}{extremes}"


def print_heading(title: str, *columns: str) -> None:
    """Print a title and the header of a table."""
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    """Print one row of a table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
