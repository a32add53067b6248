"""Time each command and Python function on a small and a large input (Linux only).

    python -m benchmarks.commands

Every time includes the start of a new interpreter. Keep the machine idle.
"""

import shlex
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import print_heading, print_row, time_command, time_training
from mountaincar_ppo import load_policy
from mountaincar_ppo.runs.discovery import find_runs
from wrappers.stack import MOUNTAIN_CAR

INHOUSE = "train.py --algo inhouse"
CUSTOM = f"{INHOUSE} --env benchmarks.dict_env:Dict-v0"
PLAIN_DQN = "import stable_baselines3 as sb3; sb3.DQN('MlpPolicy', 'CartPole-v1', seed=0)"
CALL = "import mountaincar_ppo; mountaincar_ppo"
DQN_ZIP_FILE = "$LOGS/dqn_20000/CartPole-v1/default/dqn_seed0/model.zip"
# A label, and the arguments of `python` with its small and its large value for `{}`.
# A case may read what an earlier one has written to `$LOGS`.
CASES = [
    ("algorithms", "train.py --algo {} -f $LOGS/default", "inhouse", "ppo inhouse"),
    ("seeds of 2,048 steps", INHOUSE + " -n 2048 --seed 1-{0} -f $LOGS/seeds_{0}", 1, 100),
    ("seeds, custom environment", CUSTOM + " -n 2048 --seed 1-{} -f $LOGS/custom", 1, 20),
    ("observation size", CUSTOM + " -n 10240 --env-kwargs size:{0} -f $LOGS/size_{0}", 10, 4000),
    (
        "width",
        INHOUSE + " -n 2048 --hyperparams net_arch:[{0},{0}] -f $LOGS/width_{0}",
        64,
        1024,
    ),
    ("DQN steps", "train.py --algo dqn --env CartPole-v1 -n {0} -f $LOGS/dqn_{0}", 1000, 20000),
    ("plain SB3 DQN steps", f'-c "{PLAIN_DQN}.learn({{}})"', 1000, 20000),
    (
        "trials",
        "train.py --optimize -n 2048 --n-trial-seeds 2 --n-trials {0} -f $LOGS/search_{0}",
        1,
        20,
    ),
    (
        "`tensorboard=True`, stored runs",
        f"-c \"{CALL}.resume('$LOGS/seeds_{{}}', tensorboard=True)\"",
        1,
        100,
    ),
    ("evaluation episodes", "evaluate.py $LOGS/width_64 --episodes {}", 100, 10000),
    ("episodes, custom environment", "evaluate.py $LOGS/size_10 --trust --episodes {}", 20, 2000),
    ("DQN episodes", "evaluate.py $LOGS/dqn_20000 --episodes {}", 100, 10000),
    ("GIF, runs", "evaluate.py $LOGS/seeds_{} --episodes 1 --gif $LOGS/car.gif", 1, 100),
    ("trace, observation size", "evaluate.py $LOGS/size_{} --trust --trace $LOGS/a.csv", 10, 4000),
    ("ONNX export, width", "evaluate.py $LOGS/width_{0} --export-onnx $LOGS/{0}.onnx", 64, 1024),
    ("SB3 export, width", "evaluate.py $LOGS/width_{0} --export-sb3 $LOGS/export_{0}", 64, 1024),
    ("zip evaluation, width", "evaluate.py $LOGS/export_{}/model.zip --trust", 64, 1024),
    (
        "zip agent, steps",
        f"train.py --trained-agent {DQN_ZIP_FILE} --trust -n {{}} -f $LOGS/agent",
        100,
        3000,
    ),
    ("report, runs", "compare.py runs $LOGS/seeds_{}", 1, 100),
    ("`results`, runs", f"-c \"{CALL}.results('$LOGS/seeds_{{}}')\"", 1, 100),
    ("lockstep", "compare.py lockstep --env {} -f $LOGS/lockstep", "CartPole-v1", MOUNTAIN_CAR),
]


def time_cases(log_directory: Path) -> None:
    """Print the time of each of `CASES` on two cores."""
    for label, template, *values in CASES:
        cells = []
        for value in values:
            line = template.format(value).replace("$LOGS", str(log_directory))
            timing = time_command([sys.executable, *shlex.split(line)], n_cores=2)
            cells.append(f"{value}: {timing.total:.1f} s")
        print_row(label, *cells)


def time_predict(log_directory: Path) -> None:
    """Print the time of `predict` for a policy that NumPy runs, and for one that SB3 runs."""
    for name, n_observations in (("seeds_1", 2), ("dqn_1000", 4)):
        run = find_runs(log_directory / name)[0]
        predict = partial(load_policy(run.path).predict, deterministic=True)
        cells = []
        for batch_size in (1, 10_000):
            observations = np.zeros((batch_size, n_observations), np.float32)
            with threadpool_limits(1):
                seconds = min(timeit.repeat(partial(predict, observations), number=20)) / 20
            cells.append(f"{batch_size}: {1e6 * seconds:,.0f} µs")
        print_row(f"`predict` of {run.config.algo}, batch size", *cells)


def main() -> None:
    """Print a Markdown table of the times."""
    print_heading("Commands", "", "Small", "Large")
    with tempfile.TemporaryDirectory() as directory:
        first = time_training("--algo", "inhouse", n_cores=2, NUMBA_CACHE_DIR=directory)
        print_row("in-house, with compilation", f"{first.total:.1f} s", "")
        time_training("--algo", "inhouse", "-n", 1)  # This fills Numba's usual cache.
        time_cases(Path(directory))
        time_predict(Path(directory))


if __name__ == "__main__":
    main()
