"""Time this project and its peers sequentially, with equal settings and cores (Linux only).

    python -m benchmarks.speed [SECTION...] [--repeats 3]

The peers are installed into their own virtual environments on first use. Keep the machine idle.
"""

import argparse
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.measure import (
    ROOT,
    Timing,
    format_range,
    print_heading,
    print_row,
    time_peer,
    time_training,
)
from mountaincar_ppo.config.argument_parsers import parse_overrides
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.training.base_configs import load_preset_configs
from mountaincar_ppo.training.run_configs import apply_overrides
from wrappers.stack import MOUNTAIN_CAR

# Width, rollout size, batch size and epochs.
SHAPES = [
    (128, 2048, 2048, 10),
    (256, 2048, 128, 3),
    (96, 1536, 512, 5),
    (64, 2048, 64, 10),
    (48, 512, 128, 6),
    (32, 128, 64, 4),
    (16, 512, 32, 4),
]
MULTI_SEED_SHAPE, N_SEEDS = (48, 512, 128, 6), 20
TASKS = [  # environment, preset, overrides
    (MOUNTAIN_CAR, "default", ""),
    (MOUNTAIN_CAR, "tuned", "n_timesteps:6144"),
    ("CartPole-v1", "default", "n_timesteps:25600"),
    ("Pendulum-v1", "default", "n_timesteps:16384"),
    ("BipedalWalker-v3", "default", "n_timesteps:16384"),
    (MOUNTAIN_CAR, "default", "n_timesteps:8192 net_arch:[512,512,512] batch_size:256"),
]
SLOW_ENV = "benchmarks.slow_env:Slow-v0"
SIMULATORS = [  # milliseconds per step, and training steps
    (0.3, 40_960),
    (3, 8_192),
]

type Timers = dict[str, Callable[[], Timing]]


def get_settings(env: str, preset: str, overrides: str = "") -> dict[str, Any]:
    """Return the settings that `train.py` would use, for a peer."""
    (base_config,) = load_preset_configs(env, [preset], ["ppo"]).configs
    config = apply_overrides(base_config, parse_overrides(overrides.split()), EnvChecker())
    return config.settings.to_dict("ppo")


def get_train_arguments(env: str, preset: str, overrides: str = "") -> list[str]:
    """Return the arguments of `train.py` for the same settings as `get_settings`."""
    hyperparams = ["--hyperparams", *overrides.split()] if overrides else []
    return ["--env", env, "--preset", preset, *hyperparams]


def format_shape_overrides(width: int, n_steps: int, batch_size: int, n_epochs: int) -> str:
    """Return the overrides that give the `article` preset one of `SHAPES`."""
    return (
        f"net_arch:[{width},{width}] n_steps:{n_steps} batch_size:{batch_size} n_epochs:{n_epochs}"
    )


def print_comparison(title: str, timers: Timers, n_repeats: int) -> None:
    """Run each timer once per repeat. A ratio is to the first timer, within the same repeat."""
    repeats = [[timer() for timer in timers.values()] for _ in range(n_repeats)]
    print_heading(title, "", "Training", "Command", "Training ratio", "Command ratio")
    for name, timings in zip(timers, zip(*repeats, strict=True), strict=True):
        pairs = [(timing, repeat[0]) for timing, repeat in zip(timings, repeats, strict=True)]
        print_row(
            name,
            format_range((timing.train for timing in timings), " s"),
            format_range((timing.total for timing in timings), " s"),
            format_range((timing.train / first.train for timing, first in pairs), "×"),
            format_range((timing.total / first.total for timing, first in pairs), "×"),
        )


def install_peers(args: argparse.Namespace, requirements: str = "requirements") -> str:
    """Create a virtual environment for a requirements file if needed, and return its Python."""
    python = args.peers / requirements / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", args.peers / requirements], check=True)
        path = ROOT / "benchmarks" / "peers" / f"{requirements}.txt"
        subprocess.run([python, "-m", "pip", "install", "-qr", path], check=True)
    return str(python)


def time_shapes(args: argparse.Namespace) -> None:
    """Compare the in-house PPO with the compiled peers, without periodic evaluation."""
    # RLtools uses the system's OpenBLAS, which may not detect this processor as NumPy's does.
    blas_kernel = str(threadpool_info()[0]["architecture"])
    python = install_peers(args)
    columns = ["Width, rollout, batch, epochs", "In-house PPO", "RLtools", "Rejax", "Lower bound"]
    print_heading("Seconds of training (and of the command)", *columns)
    for shape in SHAPES:
        task = MOUNTAIN_CAR, "article", format_shape_overrides(*shape)
        settings = get_settings(*task)
        timers = (
            partial(
                time_training, "--algo", "inhouse", "--eval-freq", 0, *get_train_arguments(*task)
            ),
            partial(
                time_peer,
                python,
                "rltools_ppo",
                MOUNTAIN_CAR,
                settings,
                OPENBLAS_CORETYPE=blas_kernel,
            ),
            partial(time_peer, python, "rejax_ppo", MOUNTAIN_CAR, settings),
        )
        repeats = [[timer() for timer in timers] for _ in range(args.repeats)]
        cells = [
            f"{median(t.train for t in timings):.2f} ({median(t.total for t in timings):.1f})"
            for timings in zip(*repeats, strict=True)
        ]
        print_row(", ".join(map(str, shape)), *cells, f"{compute_lower_bound(settings):.2f}")


def compute_lower_bound(settings: dict[str, Any]) -> float:
    """Return the seconds for the hidden layers' products at peak speed, plus the env steps."""
    n_steps = -(-settings["n_timesteps"] // settings["n_steps"]) * settings["n_steps"]
    matrix = np.ones((1024, 1024), np.float32)
    with threadpool_limits(1):
        product_seconds = min(timeit.repeat(partial(np.dot, matrix, matrix), number=3)) / 3
    env = gym.make(MOUNTAIN_CAR).unwrapped
    env.reset(seed=0)
    step = partial(env.step, np.zeros(1, np.float32))
    step_seconds = min(timeit.repeat(step, number=10_000)) / 10_000
    # Two networks, each with one forward pass per rollout and three products per epoch.
    n_operations = 2 * (1 + 3 * settings["n_epochs"]) * settings["net_arch"][0] ** 2
    return float(n_steps * (step_seconds + n_operations * product_seconds / 1024**3))


def time_seeds(args: argparse.Namespace) -> None:
    """Compare one command for many seeds with Rejax's `vmap`, on two cores."""
    task = MOUNTAIN_CAR, "article", format_shape_overrides(*MULTI_SEED_SHAPE)
    arguments = "--algo", "inhouse", "--eval-freq", 0, "--seed", f"0-{N_SEEDS - 1}"
    settings = get_settings(*task) | {"n_seeds": N_SEEDS}
    timers: Timers = {
        "In-house PPO": partial(time_training, *arguments, *get_train_arguments(*task), n_cores=2),
        "Rejax": partial(time_peer, install_peers(args), "rejax_ppo", MOUNTAIN_CAR, settings, 2),
    }
    print_comparison(f"{N_SEEDS} seeds (our training time is of one)", timers, args.repeats)


def time_tasks(args: argparse.Namespace) -> None:
    """Compare both trainers with a plain SB3 script. A shortened run skips periodic evaluation."""
    for env, preset, overrides in TASKS:
        arguments = get_train_arguments(env, preset, overrides)
        if overrides:
            arguments += ["--eval-freq", "0", "--final-eval-episodes", "1"]
        settings = get_settings(env, preset, overrides)
        timers: Timers = {
            "In-house PPO": partial(time_training, "--algo", "inhouse", *arguments),
            "SB3 PPO": partial(time_training, "--algo", "ppo", *arguments),
            "plain SB3": partial(time_peer, sys.executable, "bare_sb3", env, settings),
        }
        print_comparison(f"{env} {preset} {overrides}", timers, args.repeats)


def time_sbx(args: argparse.Namespace) -> None:
    """Compare the in-house PPO with SBX, the JAX port of SB3, on `default`."""
    python = install_peers(args, "requirements-sbx")
    settings = get_settings(MOUNTAIN_CAR, "default")
    timers: Timers = {
        "In-house PPO": partial(time_training, "--algo", "inhouse"),
        "SBX": partial(time_peer, python, "sbx_ppo", MOUNTAIN_CAR, settings),
    }
    print_comparison("default", timers, args.repeats)


def time_simulators(args: argparse.Namespace) -> None:
    """Compare `--vec-env subproc` with `SubprocVecEnv` on two cores. Both evaluate ten episodes."""
    for milliseconds, n_timesteps in SIMULATORS:
        overrides = f"n_timesteps:{n_timesteps} n_envs:8 n_steps:256"
        settings = get_settings(SLOW_ENV, "default", overrides)
        settings |= {"env_kwargs": {"milliseconds": milliseconds}}
        settings |= {"evaluation_episodes": 10, "subprocesses": True}
        arguments = get_train_arguments(SLOW_ENV, "default", overrides)
        arguments += ["--env-kwargs", f"milliseconds:{milliseconds}", "--vec-env", "subproc"]
        arguments += ["--final-eval-episodes", "10", "--algo", "inhouse"]
        timers: Timers = {
            "In-house PPO": partial(time_training, *arguments, n_cores=2),
            "plain SB3": partial(time_peer, sys.executable, "bare_sb3", SLOW_ENV, settings, 2),
        }
        print_comparison(f"{milliseconds} ms per step, {n_timesteps:,} steps", timers, args.repeats)


SECTIONS = {
    "tasks": time_tasks,
    "shapes": time_shapes,
    "seeds": time_seeds,
    "simulators": time_simulators,
    "sbx": time_sbx,
}


def main() -> None:
    """Run the requested sections, and print a Markdown table for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"from {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peers", type=Path, default=ROOT / ".venv-peers", help="where to install the peers"
    )
    args = parser.parse_args()
    time_training("--algo", "inhouse", "-n", 1)  # This fills Numba's cache.
    for name in args.sections or SECTIONS:
        SECTIONS[name](args)


if __name__ == "__main__":
    main()
