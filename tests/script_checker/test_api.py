import sys

import pytest

from mountaincar_ppo import InputError, check_script
from tests.script_checker.helpers import MAKE_ENV, run_script


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MAKE_ENV + "1 / 0", r"(?s)crashed at line 4.*project.ppo.py\", line 4.*ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("print('hello')", "never creates an environment"),
        (MAKE_ENV, "never steps it"),
        ("import argparse; argparse.ArgumentParser().error('no --lr')", "error: no --lr"),
        ("input()", "EOFError"),
        ("import os; os._exit(3)", r"exited unexpectedly \(3\)"),
        (MAKE_ENV + "env.step([np.nan])", r"action must be finite, got \[nan\]"),
        ("import gymnasium; gymnasium.make('FrozenLake-v1')", "observation_space must be"),
    ],
)
def test_check_script_reports_cause_of_failure(script, tmp_path, source, message):
    with pytest.raises(InputError, match=message) as error_info:
        check_script(script(source), log_folder=tmp_path / "logs", jobs=1)
    assert ".script-" not in str(error_info.value)
    assert not (tmp_path / "logs").exists()


TRAIN_FOREVER = """
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
while True:
    collect_rollout()
    optimizer.step()
"""
WORKER_PROCESS = """
import multiprocessing, gymnasium as gym, torch
def run_worker(pipe):
    env = gym.make("Pendulum-v1")
    env.reset()
    while True:
        pipe.send(env.step(pipe.recv()))
pipe, worker_pipe = multiprocessing.Pipe()
multiprocessing.set_start_method("spawn")
multiprocessing.Process(target=run_worker, args=[worker_pipe]).start()
def collect_rollout():
    for _ in range(800):  # exceeds the run's step budget
        pipe.send([0.0])
        pipe.recv()
"""
DIRECT_INSTANCE = """
import torch
from gymnasium.envs.classic_control import PendulumEnv
env = PendulumEnv()
print("unrelated output")
env.reset()
def collect_rollout():
    env.step([0.0])
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param(
            WORKER_PROCESS,
            "steps its environments in worker processes",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="The script forks."),
            id="worker_process",
        ),
        pytest.param(DIRECT_INSTANCE, "instantiates PendulumEnv without", id="direct_instance"),
    ],
)
def test_unsupported_env_usage_is_rejected_at_first_update(script, source, message):
    with pytest.raises(InputError, match=f"cannot be checked: it {message}.*are supported$"):
        check_script(script(source + TRAIN_FOREVER), checks_only=True, jobs=1)


def test_pretraining_before_first_env_step_is_supported(script):
    pretraining = "import torch\ntorch.optim.SGD([torch.zeros(1)]).step()\n"
    source = pretraining + MAKE_ENV + pretraining + "env.step([0.5])"
    assert run_script(script(source)).actions == [0.5]
