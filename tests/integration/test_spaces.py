"""Discrete actions, flattened observations and unregistered environments, end to end."""

import json
from collections import OrderedDict
from functools import partial

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mountaincar_ppo import InputError, evaluate, load_policy, train
from mountaincar_ppo.envs.baselines import measure_baseline
from mountaincar_ppo.envs.env_checker import check_env
from mountaincar_ppo.envs.policy_evaluation import run_episodes
from mountaincar_ppo.envs.registration import resolve_env_id
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.envs.training_envs import record_episodes, replay_episodes
from mountaincar_ppo.evaluation.api import EvaluationOptions, run_evaluation
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.worker import train_run
from tests.envs.helpers import TINY_SETTINGS, ZERO_POLICY
from tests.evaluation.test_export import run_onnx
from tests.helpers import (
    EVAL_EPISODES,
    assert_same_result,
    create_config,
    get_nonconforming_env_id,
    read_csv_rows,
    train_in_process,
)
from tests.interruption import train_until
from tests.nonconforming_envs import CorridorEnv, SliderEnv
from wrappers import EpisodeReplay

SETTINGS = TINY_SETTINGS | {"rescale_actions": False, "init": "torch"}
CORRIDOR_ID = get_nonconforming_env_id("CorridorEnv")
CORRIDOR_INPUTS = ["0:5 observation['cell'] (one-hot, 0 to 4)", "5:6 observation['time']"]
ACTION_SPACES = [Discrete(3), MultiDiscrete([2, 4]), MultiBinary(3)]


class ActionSumEnv(gym.Env):
    """The reward is the sum of the action, which must be in the action space. It has two steps."""

    observation_space = Box(0, np.inf, (1,))

    def __init__(self, space_index=0):
        self.action_space = ACTION_SPACES[space_index]

    def reset(self, *, seed=None, options=None):
        self.total = self.n_steps = 0
        return [0], {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action.dtype == self.action_space.dtype
        self.total += action.sum()
        self.n_steps += 1
        return [self.total], action.sum(), self.n_steps == 2, False, {}


def create_action_sum_task(space_index):
    return Task(resolve_env_id(ActionSumEnv), 0, None, {"space_index": space_index})


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def corridor_run(tmp_path_factory):
    return train_in_process(tmp_path_factory.mktemp("corridor"), env=CORRIDOR_ID, **SETTINGS)


@pytest.mark.parametrize(
    ("space_index", "mean", "variance"), [(0, 1, 2 / 3), (1, 2, 1.5), (2, 1.5, 0.75)]
)
def test_random_policy_is_uniform_over_integer_actions(space_index, mean, variance):
    task = create_action_sum_task(space_index)
    assert not check_env(task).spaces.is_continuous
    result = measure_baseline(task, 400).random
    assert result.raw_return == pytest.approx(2 * mean, abs=4 * result.standard_error)
    assert result.raw_return_std**2 == pytest.approx(2 * variance, rel=0.2)


@pytest.mark.parametrize(("space_index", "action"), [(0, 2), (1, [1, 3]), (2, [1, 0, 1])])
def test_policy_function_returns_integer_actions(space_index, action):
    hyperparams = {"env_kwargs": {"space_index": space_index}}
    (row,) = evaluate(
        policy=lambda _: action, env=ActionSumEnv, hyperparams=hyperparams, episodes=1
    )
    assert row["raw_return"] == 2 * np.sum(action)


@pytest.mark.parametrize("action", [3, -1, 0.5, [1, 1], None])
def test_invalid_discrete_action_is_not_clipped(action):
    with pytest.raises(InputError, match=r"expected an action in Discrete\(3\)"):
        evaluate(policy=lambda _: action, env=ActionSumEnv, episodes=1)


def test_subprocess_envs_replay_integer_actions():
    tasks = [Task("Taxi-v4", 0, None), *map(create_action_sum_task, range(3))]
    with EnvWorkerPool(2, partial(__import__, __name__)) as workers:
        for task in tasks:
            with workers.open_envs([task.make] * 2) as envs:
                envs = [EpisodeReplay(env) for env in envs]
                action = np.ones(envs[0].action_space.shape, np.int64)[()]
                for env in envs:
                    env.reset(seed=1)
                expected = [env.step(action)[0] for env in envs]
                np.testing.assert_array_equal(*expected)
                actual = replay_episodes(envs, record_episodes(envs))
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1"])
def test_loaded_policy_acts_in_unwrapped_tabular_env(tmp_path, env_id):
    config = create_config(env=env_id, eval_freq=0, final_eval_episodes=2, **SETTINGS)
    (run,) = create_runs(tmp_path, [config])
    assert train_run(run.path) is None
    policy = load_policy(run.path)
    env = gym.make(env_id)
    observation, _ = env.reset(seed=3)
    total, is_done = 0, False
    while not is_done:
        action, _ = policy.predict(observation, deterministic=True)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
        is_done = terminated or truncated
    (row,) = evaluate(run.path, seed=3, episodes=1)
    assert row["raw_return"] == total


@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
def test_resumed_tabular_run_equals_uninterrupted_run(tmp_path, algo):
    config = create_config(
        algo,
        env="FrozenLake-v1",
        eval_freq=0,
        n_envs=2,
        final_eval_episodes=2,
        **SETTINGS | {"n_timesteps": 256},
    )
    uninterrupted, interrupted = create_runs(tmp_path, [config, config])
    assert train_run(uninterrupted.path) is None
    train_until(interrupted, checkpoint_step=64, crash_step=192)
    assert train_run(interrupted.path) is None
    assert_same_result(interrupted.path, uninterrupted.path)


def test_exports_match_predict_and_record_input_order(corridor_run, tmp_path):
    onnx_path = tmp_path / "policy.onnx"
    options = EvaluationOptions(
        corridor_run.path, env=CORRIDOR_ID, export_onnx=onnx_path, export_sb3=tmp_path
    )
    messages = run_evaluation(options).output_messages
    assert messages[-1] == f"Input order: {'; '.join(CORRIDOR_INPUTS)}."
    (metadata,) = onnx.load(onnx_path).metadata_props
    assert (metadata.key, json.loads(metadata.value)) == ("input_order", CORRIDOR_INPUTS)

    cells, times = np.tile(range(5), 8), np.linspace(-20, 30, 40, dtype=np.float32)[:, None]
    inputs = np.hstack([np.eye(5, dtype=np.float32)[cells], times])
    batch = {"time": times, "cell": cells}
    expected, _ = load_policy(corridor_run.path).predict(batch, deterministic=True)
    np.testing.assert_array_equal(run_onnx(onnx_path, inputs), expected, strict=True)
    model = PPO.load(tmp_path / "model.zip", device="cpu")
    np.testing.assert_array_equal(model.predict(inputs, deterministic=True)[0], expected)
    assert model.observation_space.source_space == CorridorEnv.observation_space

    run_row, zip_row = evaluate([corridor_run.path, tmp_path / "model.zip"], trust=True, episodes=5)
    assert zip_row["raw_return"] == run_row["raw_return"]


def test_policy_function_and_trace_use_unflattened_observations(tmp_path):
    def move_to_center(observation):
        return 1 - np.sign(observation["cell"] - 2)

    for _ in range(2):  # A trace may replace a trace.
        evaluate(policy=move_to_center, env=CORRIDOR_ID, episodes=1, trace=tmp_path / "trace.csv")
    rows = read_csv_rows(tmp_path / "trace.csv")
    assert list(rows[0]) == [
        "step",
        "observation.cell_0",
        "observation.time_0",
        "action_0",
        "reward",
    ]
    assert [row["observation.cell_0"] for row in rows[:4]] == ["0", "1", "2", "2"]
    assert [row["action_0"] for row in rows[:4]] == ["2", "2", "1", "1"]


def test_changed_input_order_is_rejected(corridor_run, monkeypatch):
    members = OrderedDict(reversed(CorridorEnv.observation_space.spaces.items()))
    monkeypatch.setattr(CorridorEnv, "observation_space", Dict(members))
    with pytest.raises(InputError, match=r"spaces of .* have changed"):
        evaluate(corridor_run.path, env=CORRIDOR_ID)


def test_external_model_gets_unflattened_observations(tmp_path):
    env = VecNormalize(DummyVecEnv([partial(gym.make, CORRIDOR_ID)]), norm_obs_keys=["time"])
    env.obs_rms["time"].mean += 5
    model = PPO("MultiInputPolicy", env, device="cpu", seed=0)
    model.save(tmp_path / "model.zip")
    env.save(tmp_path / "model_vecnormalize.pkl")

    def predict_action(observation):
        return model.predict(env.normalize_obs(observation), deterministic=True)[0]

    rows = evaluate("model.zip", policy=predict_action, env=CORRIDOR_ID, trust=True, episodes=1)
    assert rows[0]["raw_return"] == rows[1]["raw_return"]
    with pytest.raises(InputError, match="does not match FrozenLake-v1"):
        evaluate("model.zip", env="FrozenLake-v1", trust=True)


def test_lambda_trains_in_worker_process(corridor_run, tmp_path):
    def create_factory(limit):
        return lambda: gym.wrappers.TimeLimit(CorridorEnv(), limit)

    env_id = resolve_env_id(create_factory(12))
    assert env_id == resolve_env_id(create_factory(12)) != resolve_env_id(create_factory(13))
    options = {"seed": corridor_run.config.seed, "hyperparams": SETTINGS, "log_folder": tmp_path}
    (path,) = train("inhouse", env=env_id, final_eval_episodes=EVAL_EPISODES, **options)
    assert Run(path).summary.eval == corridor_run.summary.eval
    (row,) = evaluate(path, env=create_factory(12))
    assert row["raw_return"] == corridor_run.summary.eval.raw_return


def test_unregistered_class_is_not_confused_with_versioned_id():
    env_id = resolve_env_id(SliderEnv)
    assert env_id == "tests.nonconforming_envs:SliderEnv"
    assert Task(env_id, 0, None).time_limit is None  # SliderEnv-v0 has a limit.
    with Task(env_id, 0, 3).make() as env:
        (episode,) = run_episodes(ZERO_POLICY, [env], seed=0)
    assert episode.length == 3


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (SliderEnv(), "instance of SliderEnv.*Pass its id, its class, or a function"),
        (7, "must be an environment id, a class, or a function .* got 7"),
        (f"{__name__}:SETTINGS", "SETTINGS must be an environment id"),
        (f"{__name__}:ActionSumEnw", "did you mean 'ActionSumEnv'"),
        ("__main__:Missing", "only in the script or notebook that defines Missing"),
    ],
)
def test_invalid_env_argument_is_rejected(env, message):
    with pytest.raises(InputError, match=message):
        evaluate(policy=lambda _: 0, env=env)
