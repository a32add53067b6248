"""Construction of an SB3 model and its `VecNormalize` from the settings."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from torch import nn

from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.settings import ENV_KEYS, Settings, get_setting_keys
from mountaincar_ppo.config.values import Schedule
from mountaincar_ppo.envs.spaces import Spaces, create_action_space
from mountaincar_ppo.envs.subproc_env import AsyncStepDispatcher
from mountaincar_ppo.errors import InputError, format_error
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.sb3.arguments import (
    FLAT_POLICY_KEYS,
    convert_arguments,
    convert_schedule,
    get_algorithm_class,
    import_classes,
)
from mountaincar_ppo.sb3.policy import ArticlePolicy, RecurrentArticlePolicy
from wrappers.types import Env

# The environments and `SB3Trainer` apply these settings.
NON_MODEL_KEYS = (
    *ENV_KEYS,
    "n_envs",
    "n_timesteps",
    "normalize",
    "store_clipped_actions",
    "callback",
    "algo_class",
    "policy_kwargs",
)


class SpacesOnlyEnv(gym.Env[Any, Any]):
    """An environment stub, for building a model that never steps."""

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space = observation_space
        self.action_space = action_space


class _AsyncDispatchVecEnv(DummyVecEnv):
    """A `DummyVecEnv` that sends actions to subprocess environments before it steps the others."""

    def __init__(self, env_fns: list[Callable[[], Env]]) -> None:
        super().__init__(env_fns)
        self._dispatcher = AsyncStepDispatcher(self.envs)

    def step_async(self, actions: Array) -> None:
        super().step_async(actions)
        self._dispatcher.step_async(actions)


def build_model(algo: str, envs: Sequence[Env], settings: Settings, seed: int | None) -> Any:
    """Build an untrained SB3 model.

    Settings that this function does not consume are passed to SB3 as keyword arguments. SB3 rejects
    unknown keywords, so no setting can be ignored.

    :param algo: A key of `ALGORITHMS`.
    :param envs: The sub-environments of the model's vectorized environment.
    :param settings: The hyperparameters.
    :param seed: The seed of the model, the environments and the global generators.
    :return: The model, on the CPU, with a logger that has no outputs.
    """
    env_fns: Any = [lambda env=env: env for env in envs]
    # `EvalCallback` warns unless its environment has the class of the training environment.
    vec_env_class = (
        _AsyncDispatchVecEnv if AsyncStepDispatcher(envs).has_remote_envs else DummyVecEnv
    )
    vec_env: VecEnv = vec_env_class(env_fns)
    if settings.normalize:
        vec_env = create_vec_normalize(vec_env, settings)

    algorithm_class = get_algorithm_class(algo, settings.algo_class)
    values: dict[str, Any] = dict(settings.algo_kwargs)
    kwargs: dict[str, Any]
    if settings.is_generic:
        policy, kwargs = values.pop("policy", "MlpPolicy"), {}
        policy_kwargs = {key: values.pop(key) for key in FLAT_POLICY_KEYS if key in values}
    else:
        policy, kwargs, policy_kwargs = _convert_ppo_settings(algo, settings)
    kwargs |= convert_arguments(values, algorithm_class, vec_env)
    policy_kwargs = import_classes(deepcopy(policy_kwargs | settings.policy_kwargs))
    model = algorithm_class(
        policy, vec_env, policy_kwargs=policy_kwargs, seed=seed, device="cpu", **kwargs
    )
    model.set_logger(Logger(None, []))  # The callbacks write the logs.
    return model


def check_model(algo: str, settings: Settings, spaces: Spaces) -> None:
    """Build a model and predict once, and raise `InputError` if SB3 rejects the settings."""
    observation_space = gym.spaces.Box(-1, 1, (spaces.n_observations,))
    action_space = create_action_space(spaces.action_low, spaces.action_high)
    try:
        envs = [SpacesOnlyEnv(observation_space, action_space) for _ in range(settings.n_envs)]
        model = build_model(algo, envs, settings, seed=None)
        model.predict(observation_space.sample(), deterministic=True)
    except Exception as error:
        raise InputError(f"{settings.algo_class or algo}: {format_error(error):.600}") from error


def _convert_ppo_settings(
    algo: str, settings: Settings
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Return the policy, the constructor's arguments and `policy_kwargs` for the typed settings."""
    kwargs = {
        key: getattr(settings, key) for key in get_setting_keys(algo) if key not in NON_MODEL_KEYS
    }
    del kwargs["net_arch"]
    init = kwargs.pop("init")
    policy_kwargs: dict[str, Any] = {
        "net_arch": {"pi": [*settings.actor_layers], "vf": [*settings.critic_layers]},
        "activation_fn": {"tanh": nn.Tanh, "relu": nn.ReLU}[kwargs.pop("activation_fn")],
        "ortho_init": init != "torch",
        "log_std_init": kwargs.pop("log_std_init"),
        "optimizer_kwargs": {"eps": kwargs.pop("adam_eps")},
    }
    if "optimizer_class" in settings.policy_kwargs:  # It may have no `eps`.
        del policy_kwargs["optimizer_kwargs"]
    is_recurrent = ALGORITHMS[algo].recurrent
    if is_recurrent:
        policy_kwargs["lstm_hidden_size"] = kwargs.pop("lstm_hidden_size")
    article_kwargs = {
        "tanh_mean": kwargs.pop("tanh_mean"),
        "wide_heads": init == "article",
        "rescale_actions": kwargs.pop("rescale_actions"),
        "bounds_loss_coef": kwargs.pop("bounds_loss_coef", 0.0),
    }
    policy: str | type[ArticlePolicy] = "MlpLstmPolicy" if is_recurrent else "MlpPolicy"
    if any(article_kwargs.values()):
        policy = RecurrentArticlePolicy if is_recurrent else ArticlePolicy
        policy_kwargs |= article_kwargs
    return policy, {key: _to_sb3_value(value) for key, value in kwargs.items()}, policy_kwargs


def create_vec_normalize(vec_env: VecEnv, settings: Settings) -> VecNormalize:
    """Wrap `vec_env` in a `VecNormalize` with the `normalize` and `gamma` of `settings`."""
    gamma: Any = settings.algo_kwargs.get("gamma", settings.gamma)
    return VecNormalize(
        vec_env,
        norm_obs=settings.normalize_obs,
        norm_reward=settings.normalize_reward,
        gamma=gamma,
    )


def _to_sb3_value(value: object) -> object:
    return convert_schedule(value) if isinstance(value, Schedule) else value
