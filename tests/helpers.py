"""Helper functions and constants that the tests share."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from mountaincar_ppo.config.yaml_io import dump_yaml, read_yaml
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.training_envs import open_training_envs
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.protocols import TrainingCallback
from mountaincar_ppo.sb3.custom_callbacks import CustomCallbackList
from mountaincar_ppo.training.base_configs import load_preset_configs
from mountaincar_ppo.training.run_configs import plan_runs
from mountaincar_ppo.training.worker import load_trainer_class, train_run

ROOT = Path(__file__).parents[1]
MOUNTAIN_CAR = "MountainCarContinuous-v0"
# Tests must pass for any seed. `TEST_SEED=7 make test` selects another one.
SEED = int(os.environ.get("TEST_SEED", 0))
EVAL_EPISODES = 5
SMALL_SETTINGS = {
    "n_steps": 64,
    "batch_size": 32,
    "n_epochs": 2,
    "net_arch": [8, 8],
    "max_episode_steps": 50,
}


def get_probe_env_id(name):
    return f"tests.probe_envs:{name}-v0"


def get_nonconforming_env_id(name):
    return f"tests.nonconforming_envs:{name}-v0"


@cache
def load_base_configs(env, preset, algo):
    """Parsing hyperparams.yml takes longer than most tests."""
    return load_preset_configs(env, [preset], [algo])


def create_config(
    algo="inhouse",
    preset="default",
    env=MOUNTAIN_CAR,
    seed=SEED,
    eval_freq=None,
    final_eval_episodes=EVAL_EPISODES,
    **overrides,
):
    base = load_base_configs(env, preset, algo).with_options(
        final_eval_episodes=final_eval_episodes
    )
    return plan_runs(base.configs, [overrides], [seed], EnvChecker(), eval_freq)[0]


def create_trainer(config):
    with open_training_envs(config) as envs:  # These environments still work after `close`.
        if callback_specs := config.settings.callback:
            return load_trainer_class(config)(
                config, envs, CustomCallbackList(callback_specs, ROOT)
            )
        return load_trainer_class(config)(config, envs)


class RecordingCallback(TrainingCallback):
    """Records the arguments of every episode and update event."""

    def __init__(self):
        self.episodes, self.updates = [], []

    def on_episode_end(self, step, totals):
        self.episodes.append((step, totals))

    def on_update_end(self, step, metrics):
        self.updates.append((step, metrics))


def train_in_process(directory, algo="inhouse", **options):
    """Train a run in the calling process, so that monkeypatches apply, and return it."""
    (run,) = create_runs(directory, [create_config(algo, **options)])
    assert train_run(run.path) is None
    return run


def to_hyperparams_args(settings):
    return ["--hyperparams", *(f"{key}:{value}" for key, value in settings.items())]


def get_command_line(script, *arguments):
    return [sys.executable, str(ROOT / f"{script}.py"), *map(str, arguments)]


def run_command(script, *arguments, status=0, **options):
    """Run an entry point, and assert that it exits with `status` and prints no traceback."""
    options.setdefault("cwd", ROOT)
    process = subprocess.run(
        get_command_line(script, *arguments), capture_output=True, text=True, timeout=200, **options
    )
    assert process.returncode == status, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(0.01)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_scalars(directory):
    """Read a run's `(step, value)` points by tag, with TensorBoard's loader."""
    points = {}
    for path in sorted(directory.glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points


def assert_same_result(actual_directory, expected_directory):
    """Assert that two run directories have the same episodes and the same final model."""
    episodes = (actual_directory / "episodes.csv").read_text()
    assert episodes == (expected_directory / "episodes.csv").read_text()
    with (
        np.load(actual_directory / "final.npz") as actual,
        np.load(expected_directory / "final.npz") as expected,
    ):
        np.testing.assert_equal(dict(actual), dict(expected))


def copy_run_with_overrides(source, target, score=None, **config):
    """Copy a run, overriding keys of its config.yml and, with `score`, its final mean return."""
    shutil.copytree(source, target)
    stored = read_yaml(target / "config.yml")
    for key, value in config.items():
        (stored["settings"] if key in stored["settings"] else stored)[key] = value
    (target / "config.yml").write_text(dump_yaml(stored))
    if score is not None:
        summary = json.loads((target / "summary.json").read_text())
        for key in {"eval", "eval_on_preset_task"} & set(summary):
            summary[key] |= {"shaped_return": score, "success_rate": float(score > 0)}
        (target / "summary.json").write_text(json.dumps(summary))
    return target


def read_directory_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def contains_file(directory, name):
    """Return whether a file `name` is under `directory`, which another process may be modifying."""
    return any(name in files for _, _, files in os.walk(directory))
