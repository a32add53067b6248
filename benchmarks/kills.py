"""Kill training at random times, resume it, and compare with an uninterrupted run (Linux only).

    python -m benchmarks.kills [--kills 20]

The kills cycle through three signals and four phases. Exits with status 1 if any result differs.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import ROOT, get_command_line, print_heading, print_row
from mountaincar_ppo.runs.discovery import find_runs

N_TIMESTEPS = {"inhouse": 300_000, "ppo": 16_000}  # long enough for three checkpoints
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
PHASES = ("start-up", "training", "mid-write", "training")


def read_outputs(log_directory: Path) -> list[bytes]:
    """Read the episode log and the models of the only run in `log_directory`."""
    (run,) = find_runs(log_directory)
    return [(run.path / name).read_bytes() for name in ("episodes.csv", "final.npz", "best.npz")]


def kill_and_resume(
    command: list[str], log_directory: Path, signum: int, phase: str, delay: float
) -> tuple[str, float]:
    """Start `command`, send it a signal, and finish the run.

    :return: A description of the files after the kill, and the seconds until all processes exited.
    """

    def wait_until(condition: Callable[[], object]) -> None:
        while not condition() and process.poll() is None:
            time.sleep(0.0001)

    process = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    if phase != "start-up":
        wait_until(lambda: any(log_directory.glob("[!.]*/*/*/episodes.csv")))
    time.sleep(delay)
    workers = []
    if phase == "mid-write":  # Signal the worker directly, before it completes the write.
        workers = psutil.Process(process.pid).children()
        wait_until(lambda: any(log_directory.glob("[!.]*/*/*/.partial")))
    kill_time = time.perf_counter()
    for target in [*workers, psutil.Process(process.pid)] if process.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            target.send_signal(signum)
    process.communicate()  # Returns once every worker has closed the pipe.
    seconds = time.perf_counter() - kill_time

    files = {path.name for path in log_directory.glob("[!.]*/*/*/*")}
    descriptions = {
        "summary.json": "a finished run",
        "checkpoint.npz": "a checkpoint",
        "config.yml": "its settings",
    }
    saved_state = next((text for name, text in descriptions.items() if name in files), "nothing")
    resume_command = get_command_line("train", "--resume", log_directory) if files else command
    subprocess.run(resume_command, cwd=ROOT, check=True, capture_output=True)
    return saved_state + " and a partial file" * (".partial" in files), seconds


def main() -> int:
    """Run the benchmark and return its exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="the number of kills per algorithm")
    args = parser.parse_args()
    rng = random.Random(0)
    all_identical = True
    print_heading("Kills", "Algorithm", "Signal", "Phase", "Saved state", "Exit time", "Result")
    for algo, n_timesteps in N_TIMESTEPS.items():
        with tempfile.TemporaryDirectory() as directory:
            command = get_command_line("train", "--algo", algo, "-n", n_timesteps, "-f")
            uninterrupted = Path(directory, "uninterrupted")
            subprocess.run([*command, uninterrupted], cwd=ROOT, check=True, capture_output=True)
            duration = find_runs(uninterrupted)[0].summary.train_seconds
            for index in range(args.kills):
                signum = SIGNALS[index % len(SIGNALS)]
                phase = PHASES[index % len(PHASES)]
                log_directory = Path(directory, str(index))
                delay = rng.uniform(0, 1.5 if phase == "start-up" else 0.8 * duration)
                saved_state, seconds = kill_and_resume(
                    [*command, str(log_directory)], log_directory, signum, phase, delay
                )
                identical = read_outputs(log_directory) == read_outputs(uninterrupted)
                all_identical &= identical
                print_row(
                    algo,
                    signum.name,
                    phase,
                    saved_state,
                    f"{seconds:.2f} s",
                    "identical" if identical else "DIFFERS",
                )
    return 0 if all_identical else 1


if __name__ == "__main__":
    sys.exit(main())
