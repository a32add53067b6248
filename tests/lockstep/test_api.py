import sys

import gymnasium as gym
import numpy as np
import pytest

import compare
from mountaincar_ppo import check_lockstep
from mountaincar_ppo.config.values import Schedule
from mountaincar_ppo.inhouse import normalization, ppo, rollout, update
from mountaincar_ppo.inhouse.trainer import InhouseTrainer
from mountaincar_ppo.lockstep.api import run_lockstep
from mountaincar_ppo.lockstep.comparison import summarize_results
from mountaincar_ppo.numerics.jit import jit_cached
from tests.helpers import MOUNTAIN_CAR, SEED, create_config

SHORT_RUN = {"n_steps": 128, "n_epochs": 3, "max_episode_steps": 60}
COMMON_OVERRIDES = {
    "activation_fn": "relu",
    "net_arch": {"pi": [24], "vf": [32, 8]},
    "target_kl": 1e-4,
    "clip_range": "lin_0.02",
    "clip_range_vf": "lin_0.01",
    "normalize_advantage": False,
}


@pytest.mark.parametrize(
    ("env", "preset", "overrides"),
    [
        *(
            (MOUNTAIN_CAR, preset, {})
            for preset in ("default", "article", "listing", "tuned", "quick", "unshaped")
        ),
        (
            MOUNTAIN_CAR,
            "default",
            {"n_envs": 3, "batch_size": 50, "use_sde": True, "net_arch": [9, 5, 7]},
        ),
        (
            MOUNTAIN_CAR,
            "default",
            {"n_steps": 129, "batch_size": 64, "normalize": "reward", "gamma": 0.9},
        ),
        (MOUNTAIN_CAR, "listing", {"timeout_bonus": 100, "normalize": "obs", "init": "torch"}),
        *(
            (MOUNTAIN_CAR, "default", {"batch_size": 32, key: value})
            for key, value in COMMON_OVERRIDES.items()
        ),
        (MOUNTAIN_CAR, "tuned", COMMON_OVERRIDES | {"n_envs": 2}),
        (MOUNTAIN_CAR, "default", {"tanh_mean": False, "bounds_loss_coef": 3.0, "batch_size": 50}),
        (MOUNTAIN_CAR, "default", {"env_wrapper": "examples.energy_shaping.EnergyShaping"}),
        (MOUNTAIN_CAR, "default", {"env_wrapper": "gymnasium.wrappers.TimeAwareObservation"}),
        ("Pendulum-v1", "default", {"env_kwargs": {"g": 1.62}, "tanh_mean": True}),
        ("LunarLanderContinuous-v3", "default", {"n_envs": 2}),
        ("BipedalWalker-v3", "default", {"n_envs": 2, "batch_size": 64, "use_sde": True}),
    ],
)
def test_implementations_agree(env, preset, overrides):
    if env in ("LunarLanderContinuous-v3", "BipedalWalker-v3"):
        pytest.importorskip("Box2D")
    result = run_lockstep(create_config("ppo", preset, env, **SHORT_RUN | overrides))
    assert result.first_failure is None, result.max_differences
    assert result.n_updates >= 3
    assert result.n_truncations > 0
    assert not result.has_incomplete_coverage
    assert result.max_differences["gradient"] > 0  # 0 would mean a comparison with itself


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("CartPole-v1", {"n_envs": 1}),
        ("CartPole-v1", COMMON_OVERRIDES | {"n_envs": 2, "batch_size": 50}),
        ("MountainCar-v0", {"n_envs": 3, "batch_size": 100, "ent_coef": 0.1, "init": "torch"}),
    ],
)
def test_implementations_agree_on_discrete_actions(env, overrides):
    result = run_lockstep(create_config("ppo", "default", env, **SHORT_RUN | overrides))
    assert result.first_failure is None, result.max_differences
    assert result.n_updates >= 3
    assert result.max_differences["gradient"] > 0


def test_implementations_agree_without_time_limit(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Unlimited-v0", gym.spec("CartPole-v1").entry_point)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    config = create_config("ppo", "default", "CartPole-v1", n_envs=1, **SHORT_RUN)
    settings = config.settings.model_copy(update={"max_episode_steps": None})
    result = run_lockstep(config.model_copy(update={"env": spec.id, "settings": settings}))
    assert summarize_results([result]).passed, result.max_differences
    assert result.n_truncations == 0
    assert result.n_terminations > 0


def test_wrong_sign_of_gumbel_noise_is_detected(monkeypatch):
    monkeypatch.setattr(ppo.PPO, "_sample_noise", map_result(np.negative)(ppo.PPO._sample_noise))
    result = run_lockstep(create_config("ppo", "default", "CartPole-v1", n_envs=1, **SHORT_RUN))
    assert result.first_failure.stage == "actions"


def map_arguments(transform):
    """Return a decorator that applies `transform` to a function's arguments."""
    return lambda function: lambda *args: function(*transform(*args))


def map_result(transform):
    """Return a decorator that applies `transform` to a function's result."""
    return lambda function: lambda *args: transform(function(*args))


def call_twice(train):
    return lambda self, batch: train(self, batch) and train(self, batch)


def stop_after_first_update(learn):
    def learn_one_update(self, callback):
        self.settings = self.settings.model_copy(update={"n_timesteps": 1})
        learn(self, callback)

    return learn_one_update


def reset_with_same_seed(init):
    def init_collector(self, envs, policy, settings, seed):
        init(self, envs, policy, settings, seed)
        if len(envs) > 1:
            self.raw_observations[:] = [env.reset(seed=seed)[0] for env in envs]

    return init_collector


def flip_entropy_sign(policy, batch, minibatch, hyperparameters, metrics):
    hyperparameters = hyperparameters._replace(ent_coef=-hyperparameters.ent_coef)
    return policy, batch, minibatch, hyperparameters, metrics


def clear_argument(index):
    """Return a decorator that replaces the array argument at `index` with zeros."""
    return map_arguments(
        lambda *args: (*args[:index], np.zeros_like(args[index]), *args[index + 1 :])
    )


# For each bug: the stages that may detect it, the function to patch, and the decorator to apply.
BUGS = {
    "no bootstrap": (["advantages"], (ppo, "compute_gae"), clear_argument(3)),
    "GAE across episodes": (["advantages"], (ppo, "compute_gae"), clear_argument(2)),
    "clipped stored action": (
        ["stored actions"],
        (ppo.PPO, "compute_returns_and_advantage"),
        map_result(lambda batch: batch._replace(actions=batch.actions.clip(-1, 1))),
    ),
    "entropy sign": (["gradient"], (update, "compute_gradient"), map_arguments(flip_entropy_sign)),
    "Adam eps": (
        ["optimizer step"],
        (update, "apply_adam_step"),
        map_arguments(lambda adam, *args: (adam._replace(eps=1e-5), *args)),
    ),
    "no observation normalization": (
        ["observations"],
        (rollout.RolloutCollector, "_allocate_buffers"),
        map_result(lambda buffers: buffers._replace(normalize_obs=False)),
    ),
    "max_grad_norm": (
        ["clipped gradient"],
        (update, "clip_grad_norm"),
        map_arguments(lambda gradient, _: (gradient, 0.1)),
    ),
    "reward normalization gamma": (
        ["rewards"],
        (normalization, "normalize_rewards"),
        map_arguments(lambda *args: (*args[:-1], 0.9)),
    ),
    "learn raises": (["training loop"], (ppo.PPO, "learn"), lambda _: None),
    "learn updates twice": (["training loop"], (ppo.PPO, "train"), call_twice),
    "learn stops early": (["training loop"], (ppo.PPO, "learn"), stop_after_first_update),
    "unreported episodes": (
        ["episodes"],
        (ppo.PPO, "collect_rollouts"),
        map_arguments(lambda self, _: (self, lambda *_: None)),
    ),
    "wrong ret_rms saved": (
        ["saved model"],
        (InhouseTrainer, "get_parameters"),
        map_result(lambda model: model | {"ret_rms.var": 1.01 * model["ret_rms.var"]}),
    ),
    "ignored seed": (["seeding"], (np.random, "SeedSequence"), map_arguments(lambda _: (0,))),
}
# These need the stress case: `default` has one environment, one minibatch and a constant schedule.
STRESS_CASE_BUGS = {
    "unshuffled minibatches": (
        ["policy loss", "value loss", "gradient"],
        (ppo.PPO, "sample_permutations"),
        map_result(np.sort),
    ),
    "dropped minibatch": (
        ["training loop"],
        (ppo.PPO, "sample_permutations"),
        map_result(lambda permutations: permutations[:, :300].copy()),
    ),
    "ignored schedule": (
        ["optimizer step"],
        (Schedule, "get_value"),
        map_arguments(lambda self, _: (self, 0)),
    ),
    "same seed for all envs": (
        ["observations"],
        (rollout.RolloutCollector, "__init__"),
        reset_with_same_seed,
    ),
}


def inject_bug(monkeypatch, bug_name):
    """Patch the in-house PPO with a bug, and return the stages that may detect it."""
    expected_stages, (owner, attribute), decorator = (BUGS | STRESS_CASE_BUGS)[bug_name]
    function = getattr(owner, attribute)
    if owner is update:  # Python cannot call a `jit_internal` function.
        function = jit_cached(function)
    monkeypatch.setattr(owner, attribute, decorator(function))
    return expected_stages


@pytest.mark.parametrize("bug_name", BUGS)
def test_injected_bug_is_detected_at_expected_stage(monkeypatch, bug_name):
    expected_stages = inject_bug(monkeypatch, bug_name)
    result = run_lockstep(create_config("ppo", net_arch=[16], **SHORT_RUN))
    assert result.first_failure.stage in expected_stages


@pytest.mark.parametrize("bug_name", STRESS_CASE_BUGS)
def test_stress_case_detects_injected_bug_at_expected_stage(monkeypatch, tmp_path, bug_name):
    expected_stages = inject_bug(monkeypatch, bug_name)
    _, stress_result = check_lockstep(
        seed=SEED, hyperparams=SHORT_RUN | {"net_arch": [16]}, log_folder=tmp_path
    )
    assert stress_result.first_failure.stage in expected_stages


def test_command_exits_with_1_and_prints_failed_stage(monkeypatch, capsys, tmp_path):
    inject_bug(monkeypatch, "ignored schedule")
    monkeypatch.setattr(
        sys, "argv", ["compare.py", "lockstep", "--hyperparams", "n_steps:128", "-f", str(tmp_path)]
    )
    assert compare.run_lockstep(compare.parse_arguments()) == 1
    assert "first at: optimizer step (case 2, update 1)" in capsys.readouterr().out
