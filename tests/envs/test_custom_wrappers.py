"""Custom wrappers affect training, but the evaluation return is always that of the task."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor

from examples.energy_shaping import EnergyShaping
from mountaincar_ppo import InputError, conclude, evaluate, train
from mountaincar_ppo.envs.env_checker import check_env
from mountaincar_ppo.envs.mountain_car import ARTICLE_TASK, VELOCITY_SIGN_POLICY, ZERO_ACTION_POLICY
from mountaincar_ppo.envs.policy_evaluation import evaluate_policy, run_episode_batches
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.worker import train_run
from tests.envs.helpers import TINY_SETTINGS, parametrize_algorithms, train_tiny_run
from tests.helpers import SMALL_SETTINGS, create_config, get_nonconforming_env_id
from wrappers import make_env

pytestmark = pytest.mark.usefixtures("in_process")


def get_episode_length(env):
    return env.get_wrapper_attr("raw_totals_so_far")()["length"]


class OverrideEpisodeWrapper(gym.Wrapper):
    """Overrides the reward and the totals, and also the start or end that `mode` selects."""

    def __init__(self, env, mode=None):
        super().__init__(env)
        self.mode = mode

    def reset(self, *, seed=None, options=None):
        self.n_steps = 0
        if self.mode == "start_at_goal":
            return self.env.reset(options={"low": 0.44, "high": 0.44})
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        self.n_steps += 1
        info.get("totals", {}).update(shaped_return=999)
        if self.mode == "terminate":
            terminated = self.n_steps >= 5
        if self.mode == "never_end":
            terminated = truncated = False
        if self.mode == "restart" and (terminated or truncated or self.n_steps == 5):
            observation, _ = self.env.reset()
        return observation, 1.0, terminated, truncated, info


class RewardBonusWrapper(gym.Wrapper):
    """Adds `bonus` to each reward, discards `info`, and truncates at `max_length`."""

    def __init__(self, env, bonus, max_length):
        super().__init__(env)
        self.bonus = bonus
        self.max_length = max_length

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        truncated |= get_episode_length(self) == self.max_length
        return observation, reward + self.bonus, terminated, truncated, {}


class DivideByZeroWrapper(gym.RewardWrapper):
    """Raises on step 30, which the 20-step check does not reach."""

    def reward(self, reward):
        return reward / (get_episode_length(self) < 30)


class SkipStepWrapper(gym.Wrapper):
    def step(self, action):
        return np.zeros(2), 0.0, True, False, {}


class RepeatActionWrapper(gym.Wrapper):
    """Repeats each action seven times, even after the episode has ended."""

    def step(self, action):
        return [self.env.step(action) for _ in range(7)][-1]


class SetPositionWrapper(gym.Wrapper):
    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.unwrapped.position = 0
        return result


class ObservationNoiseWrapper(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + self.np_random.normal() + np.random.rand()


class AlwaysSuccessWrapper(gym.Wrapper):
    def step(self, action):
        *transition, info = self.env.step(action)
        return *transition, info | {"is_success": True}


def add_time_limit_and_autoreset(env):
    return gym.wrappers.Autoreset(Monitor(gym.wrappers.TimeLimit(env, 5)))


def add_nested_monitor(env, path):
    return gym.Wrapper(Monitor(env, path))


def add_nested_normalization(env):
    env = gym.wrappers.NormalizeObservation(env)
    return gym.wrappers.TransformObservation(env, lambda observation: observation.clip(-9, 9), None)


def create_spec(name, **kwargs):
    """Return the `env_wrapper` entry for a wrapper of this module."""
    return {f"{__name__}.{name}": kwargs}


def parse_spec(name, **kwargs):
    """Return the same entry in the hashable form that `Task` takes."""
    return create_config(env_wrapper=create_spec(name, **kwargs)).settings.env_wrapper


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("add_time_limit_and_autoreset", {}),
        ("OverrideEpisodeWrapper", {"mode": "terminate"}),
        ("OverrideEpisodeWrapper", {"mode": "never_end"}),
        ("OverrideEpisodeWrapper", {"mode": "restart"}),
        ("OverrideEpisodeWrapper", {"mode": "start_at_goal"}),
    ],
    ids=str,
)
def test_evaluation_ignores_wrapper_resets_rewards_and_episode_ends(name, kwargs):
    task = ARTICLE_TASK.with_evaluation_wrappers(parse_spec(name, **kwargs))
    for policy in (ZERO_ACTION_POLICY, VELOCITY_SIGN_POLICY):
        assert evaluate_policy(policy, task, 2) == evaluate_policy(policy, ARTICLE_TASK, 2)
    assert not check_env(task).wrappers_modify_env


def test_evaluation_ignores_steps_after_episode_end():
    task = ARTICLE_TASK.with_evaluation_wrappers(parse_spec("RepeatActionWrapper"))
    result = evaluate_policy(ZERO_ACTION_POLICY, task, 2)
    assert (result.length, result.shaped_return) == (300, pytest.approx(-30))


def test_evaluation_rejects_wrapper_that_never_steps_env():
    task = ARTICLE_TASK.with_evaluation_wrappers(parse_spec("SkipStepWrapper"))
    with pytest.raises(InputError, match=r"did not call env\.step for 1000 consecutive steps"):
        evaluate_policy(ZERO_ACTION_POLICY, task, 1)


def test_wrapper_return_is_reset_for_each_episode():
    with ARTICLE_TASK._replace(env_wrapper=parse_spec("OverrideEpisodeWrapper")).make() as env:
        episodes = run_episode_batches(ZERO_ACTION_POLICY, [env], 2, 0)
    assert [episode.shaped_return for episode in episodes] == [300, 300]


def test_training_totals_include_all_segments_of_restarted_episode():
    wrappers = parse_spec("OverrideEpisodeWrapper", mode="restart")
    task = ARTICLE_TASK._replace(env_wrapper=wrappers, max_episode_steps=7)
    with task.make_training_env() as env:
        env.reset(seed=0)
        for _ in range(12):
            *_, info = env.step(np.ones(1))
    expected = {"shaped_return": 12, "raw_return": -1.2, "length": 12, "success": False}
    assert info["totals"] == pytest.approx(expected)


@parametrize_algorithms
@pytest.mark.parametrize("max_length", [50, 10])
def test_wrapper_reward_is_excluded_from_raw_and_ranked_returns(tmp_path, algo, max_length):
    wrapper = create_spec("RewardBonusWrapper", bonus=2, max_length=max_length)
    config = create_config(
        algo, n_timesteps=128, env_wrapper=wrapper, final_eval_episodes=2, **SMALL_SETTINGS
    )
    (run,) = create_runs(tmp_path, [config])
    assert train_run(run.path) is None

    episodes = run.read_episodes()
    shaping = episodes["shaped_return"] - episodes["raw_return"]
    np.testing.assert_allclose(shaping, 1.9 * max_length, 1e-6)
    assert set(episodes["success"]) == {0}
    training_result, ranked_result = run.summary.eval, run.summary.score
    assert training_result.shaped_return - training_result.raw_return == pytest.approx(1.9 * 50)
    assert ranked_result.shaped_return - ranked_result.raw_return == pytest.approx(-0.1 * 300)


def test_wrapper_that_draws_random_numbers_does_not_modify_env():
    wrappers = parse_spec("ObservationNoiseWrapper")
    task = Task(get_nonconforming_env_id("GlobalRngEnv"), 0, 9, env_wrapper=wrappers)
    assert not check_env(task).wrappers_modify_env


def test_wrapper_that_modifies_env_is_ranked_separately(reference_runs, tmp_path):
    hyperparams = TINY_SETTINGS | {"env_wrapper": create_spec("SetPositionWrapper")}
    env_id = get_nonconforming_env_id("SliderEnv")
    with pytest.warns(UserWarning, match="A wrapper modifies the state"):
        (path,) = train("inhouse", env=env_id, hyperparams=hyperparams, log_folder=tmp_path)
    tables = conclude([reference_runs["inhouse"], Run(path)]).tables
    assert ["as changed by" in table.title for table in tables] == [False, True]


def test_wrapper_defines_success_only_if_task_does_not(tmp_path):
    run = train_tiny_run(tmp_path, "SliderEnv", env_wrapper=create_spec("AlwaysSuccessWrapper"))
    assert run.summary.score.success_rate == 1
    assert set(run.read_episodes()["success"]) == {1}
    task = ARTICLE_TASK.with_evaluation_wrappers(parse_spec("AlwaysSuccessWrapper"))
    assert evaluate_policy(ZERO_ACTION_POLICY, task, 1).success_rate == 0


@parametrize_algorithms
def test_wrapper_log_contains_only_training_episodes(tmp_path, algo):
    log_path = tmp_path / "monitor.csv"
    wrapper = create_spec("add_nested_monitor", path=str(log_path))
    run = train_tiny_run(tmp_path / "logs", "SliderEnv", algo, env_wrapper=wrapper)
    evaluate(run.path, trust=True, episodes=2)
    returns = [float(line.split(",")[0]) for line in log_path.read_text().splitlines()[2:]]
    assert returns == pytest.approx(run.read_episodes()["raw_return"], abs=1e-5)


@pytest.mark.parametrize(
    ("wrapper", "expected_message"),
    [
        (create_spec("SkipStepWraper"), "SkipStepWraper'; did you mean 'SkipStepWrapper'"),
        ("missing_module.Wrapper", "cannot import missing_module.Wrapper"),
        (create_spec("SkipStepWrapper", size=1), "SkipStepWrapper could not be built: .*'size'"),
        ("gymnasium.wrappers.NormalizeObservation", "normalize:obs"),
        (create_spec("add_nested_normalization"), "nested_normalization uses NormalizeObservation"),
    ],
)
def test_train_rejects_invalid_wrapper_before_creating_run(tmp_path, wrapper, expected_message):
    with pytest.raises(InputError, match=expected_message):
        train("inhouse", hyperparams={"env_wrapper": wrapper}, log_folder=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()


def test_training_error_names_wrapper_that_raised(tmp_path):
    (run,) = create_runs(tmp_path, [create_config(env_wrapper=create_spec("DivideByZeroWrapper"))])
    cause = train_run(run.path)
    assert cause.startswith("ZeroDivisionError")
    assert cause.endswith("(in DivideByZeroWrapper.reward)")


def test_energy_shaping_bonus_telescopes_to_initial_potential():
    env = EnergyShaping(make_env(step_penalty=0), weight=10, gamma=0.9)
    observation, _ = env.reset(seed=0)
    initial_potential = env.compute_potential(observation)
    discounted_bonus = 0.0
    for step in range(300):
        observation, reward, terminated, *_ = env.step(np.sign(observation[1:] + 1e-9))
        discounted_bonus += 0.9**step * (reward + 0.1 - 100 * terminated)
        if terminated:
            break
    assert terminated
    assert discounted_bonus == pytest.approx(-initial_potential, abs=1e-4)
    assert env.compute_potential([np.pi / 6, 0]) == pytest.approx(10)
