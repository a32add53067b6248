"""Measure how time and memory scale, and the cost of checkpoints (Linux only)."""

import shutil
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import (
    get_command_line,
    print_heading,
    print_row,
    time_command,
    time_training,
)
from mountaincar_ppo import train
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.recorder import RunRecorder
from mountaincar_ppo.training.base_configs import load_preset_configs
from mountaincar_ppo.training.run_configs import plan_runs
from mountaincar_ppo.training.worker import train_run
from wrappers.stack import MOUNTAIN_CAR

# The arguments of train.py, and the shorter `n_timesteps`.
MEMORY_CASES = [
    ("--algo inhouse", 100_000),
    ("--algo inhouse --env CartPole-v1", 100_000),
    ("--algo inhouse --env benchmarks.dict_env:Dict-v0", 30_000),
    ("--algo ppo", 20_000),
    ("--algo dqn --env CartPole-v1 --hyperparams buffer_size:3000", 3_000),
]


def measure_step_scaling() -> None:
    """Print the peak memory at 1 and 10 times a base `n_timesteps`."""
    time_training("--algo", "inhouse", "-n", 1)  # Compilation would add to the first peak.
    print_heading("Peak memory", "Arguments", "Steps", "Memory", "With ten times the steps")
    for arguments, n_timesteps in MEMORY_CASES:
        timings = [
            time_training(*arguments.split(), "-n", factor * n_timesteps, n_cores=2, memory=True)
            for factor in (1, 10)
        ]
        print_row(arguments, n_timesteps, *(f"{timing.megabytes:.0f} MB" for timing in timings))


def measure_checkpoint_cost() -> None:
    """Print the fraction of training time that is spent on checkpoints."""
    print_heading("Checkpoints", "Algorithm", "Count", "Fraction of training time")
    save_checkpoint = RunRecorder._save_checkpoint
    durations = []

    def time_checkpoint(recorder: RunRecorder) -> None:
        start = time.perf_counter()
        save_checkpoint(recorder)
        durations.append(time.perf_counter() - start)

    with (
        tempfile.TemporaryDirectory() as log_directory,
        patch.object(RunRecorder, "_save_checkpoint", time_checkpoint),
    ):
        base_configs = load_preset_configs(MOUNTAIN_CAR, ["default"], ["inhouse", "ppo"]).configs
        configs = plan_runs(base_configs, [{}], [0], EnvChecker())
        for run in create_runs(Path(log_directory), configs):
            durations.clear()
            train_run(run.path)
            print_row(
                run.config.algo, len(durations), f"{sum(durations) / run.summary.train_seconds:.2%}"
            )


def measure_run_scaling() -> None:
    """Time `compare.py runs` on 1,000 runs: 10 trained ones, each copied with 100 seeds."""
    with tempfile.TemporaryDirectory() as directory:
        trained = train(
            "inhouse", ["default", "tuned"], seed=range(5), log_folder=Path(directory, "trained")
        )
        for seed in range(1000):
            source = trained[seed % len(trained)]
            target = shutil.copytree(source, Path(directory, "copies", str(seed)))
            config = (target / "config.yml").read_text()
            (target / "config.yml").write_text(
                config.replace(f"seed: {source.name[-1]}", f"seed: {seed}")
            )
        timing = time_command(
            get_command_line("compare", "runs", Path(directory, "copies")), n_cores=2, memory=True
        )
    print_heading("`compare.py runs`", "Runs", "Time", "Peak memory")
    print_row(timing.output.split()[0], f"{timing.total:.1f} s", f"{timing.megabytes:.0f} MB")


if __name__ == "__main__":
    measure_step_scaling()
    measure_checkpoint_cost()
    measure_run_scaling()
