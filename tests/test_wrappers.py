import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.monitor import Monitor

from wrappers import EpisodeReplay, RawStatistics, ShapedReturn, StepPenalty, make_env


def run_episode(env, action=0.0, state=None):
    """Run one episode; return its rewards, final (terminated, truncated) flags and totals."""
    env.reset(seed=0)
    if state:
        env.unwrapped.state = np.array(state)
    rewards = []
    while True:
        _, reward, terminated, truncated, info = env.step(np.array([action]))
        rewards.append(reward)
        if terminated or truncated:
            return rewards, (terminated, truncated), info["totals"]


def test_time_limit_truncates_and_applies_penalty():
    rewards, flags, totals = run_episode(make_env(), action=0.5)
    assert rewards == pytest.approx([-0.125] * 300)
    assert flags == (False, True)
    assert totals == pytest.approx(
        {"shaped_return": -37.5, "raw_return": -7.5, "length": 300, "success": False}
    )


@pytest.mark.parametrize("timeout_is_terminal", [False, True])
def test_goal_on_last_step_is_success_without_penalty(timeout_is_terminal):
    env = make_env(max_episode_steps=1, timeout_is_terminal=timeout_is_terminal, timeout_bonus=7)
    rewards, flags, totals = run_episode(env, state=[0.44, 0.05])
    assert (rewards, flags, totals["success"]) == ([100], (True, True), True)


def test_max_episode_steps_can_exceed_registered_limit():
    assert run_episode(make_env(max_episode_steps=1500))[2]["length"] == 1500
    assert run_episode(make_env(max_episode_steps=None))[2]["length"] == 999


def test_timeout_is_terminal_terminates_without_penalty_or_success():
    _, flags, totals = run_episode(make_env(timeout_is_terminal=True), action=-1.0)
    assert flags == (True, False)
    assert totals == pytest.approx(
        {"shaped_return": -59.9, "raw_return": -30, "length": 300, "success": False}
    )


def test_raw_return_excludes_timeout_bonus():
    totals = run_episode(make_env(timeout_is_terminal=True, timeout_bonus=100))[2]
    assert (totals["shaped_return"], totals["raw_return"]) == pytest.approx((70.1, 0))


def test_success_is_none_for_env_without_goal():
    assert run_episode(make_env("Pendulum-v1"))[2]["success"] is None


def test_reset_clears_totals():
    env = make_env(max_episode_steps=5)
    assert run_episode(env, 1.0)[2] == run_episode(env, 1.0)[2]


@pytest.mark.parametrize("penalty", [-0.1, np.nan, np.inf])
def test_step_penalty_rejects_negative_and_non_finite_values(penalty):
    with pytest.raises(ValueError, match=f"finite and non-negative, got {penalty}"):
        StepPenalty(make_env(), penalty)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_wrapped_env_passes_check_env_and_rebuilds_from_spec():
    env = make_env(step_penalty=0.25, max_episode_steps=4)
    check_env(env, skip_render_check=True)
    assert run_episode(env.spec.make())[2]["shaped_return"] == -1


@pytest.mark.parametrize("n_steps", [0, 3, 5, 13])
def test_replayed_env_continues_identically(n_steps):
    def apply_actions(env, actions):
        transitions = []
        for action in actions:
            observation, _, _, truncated, info = env.step(action)
            transitions.append(((env.reset()[0] if truncated else observation).tolist(), info))
        return transitions

    actions = np.random.default_rng(0).uniform(-1, 1, (30, 1)).astype(np.float32)
    original, restored = (EpisodeReplay(make_env(max_episode_steps=5)) for _ in range(2))
    original.reset(seed=3)
    apply_actions(original, actions[:n_steps])
    restored.replay_episode_so_far(*original.save_episode_so_far())
    assert apply_actions(restored, actions[n_steps:]) == apply_actions(original, actions[n_steps:])


@pytest.mark.parametrize("low", [-0.9, np.float32(-0.9), np.array(-0.9)])
def test_replay_restores_reset_options(low):
    original, restored = (EpisodeReplay(make_env()) for _ in range(2))
    options = {"low": low, "high": -0.8, "route": np.arange(3)}
    original.reset(seed=1, options=options)
    options["low"] = -0.81  # Mutating the argument must not affect the recording.
    observation = original.step(np.ones(1, np.float32))[0]
    assert observation[0] < -0.75
    np.testing.assert_array_equal(
        restored.replay_episode_so_far(*original.save_episode_so_far()), observation
    )


@pytest.mark.parametrize("monitor_class", [Monitor, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize("is_inner", [False, True])
def test_totals_do_not_conflict_with_episode_info(monitor_class, is_inner):
    if is_inner:
        env = monitor_class(gym.make("MountainCarContinuous-v0", max_episode_steps=1))
        env = ShapedReturn(StepPenalty(RawStatistics(env, terminates_at_goal=True)))
    else:
        env = monitor_class(make_env(max_episode_steps=1))
    env.reset(seed=0)
    info = env.step(np.zeros(1))[-1]
    assert info["totals"] == {"shaped_return": -0.1, "raw_return": 0, "length": 1, "success": False}
    assert info["episode"]["r"] == (0 if is_inner else -0.1)


@pytest.mark.parametrize(
    ("wrapper_class", "expected_totals"),
    [
        (ShapedReturn, {"shaped_return": -0.3}),
        (RawStatistics, {"raw_return": -0.3, "length": 3, "success": None}),
    ],
)
def test_each_statistics_wrapper_works_alone(wrapper_class, expected_totals):
    env = wrapper_class(gym.make("MountainCarContinuous-v0", max_episode_steps=3))
    assert run_episode(env, 1.0)[2] == pytest.approx(expected_totals)
