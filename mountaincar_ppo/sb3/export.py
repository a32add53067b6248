"""Export of a model as a `model.zip` that takes raw observations, and its `vecnormalize.pkl`."""

import copy
import io
import pickle
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.config.values import SeparateLayers
from mountaincar_ppo.envs.spaces import get_spaces
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array, Arrays
from mountaincar_ppo.policies.numpy_policy import has_matching_spaces
from mountaincar_ppo.runs.run import SB3_MODEL, SB3_NORMALIZER
from mountaincar_ppo.sb3.checkpoint import set_parameters, set_statistics
from mountaincar_ppo.sb3.metadata import attach_metadata
from mountaincar_ppo.sb3.model_builder import SpacesOnlyEnv, build_model, create_vec_normalize

TANH_KNOT_COUNT = 1000


def export_sb3_files(config: RunConfig, parameters: Arrays) -> dict[str, bytes]:
    """Export a stored model. One instance of the environment is created, to read its spaces.

    :param config: The configuration of the run.
    :param parameters: The weights, statistics and action bounds.
    :return: The contents of `model.zip` and `vecnormalize.pkl`, by file name.
    :raises InputError: If the environment's spaces no longer match `parameters`.
    """
    with Task.from_config(config).make() as task_env:
        env = SpacesOnlyEnv(task_env.observation_space, task_env.action_space)
    if not has_matching_spaces(parameters, get_spaces(env)):
        raise InputError(
            f"the spaces of {config.env} ({env.observation_space}, {env.action_space})"
            " have changed since the model was trained"
        )
    return export_parameters(config, parameters, env)


def export_parameters(
    config: RunConfig, parameters: Arrays, env: SpacesOnlyEnv
) -> dict[str, bytes]:
    """Serialize `parameters` with SB3's own policy class, so that they load without this package.

    :param config: The configuration of the run.
    :param parameters: The weights, statistics and action bounds.
    :param env: The observation and action spaces.
    :return: The contents of `model.zip` and `vecnormalize.pkl`, by file name.
    """
    settings = config.settings
    overrides: dict[str, Any] = {
        "tanh_mean": False,
        "rescale_actions": False,
        "bounds_loss_coef": 0.0,
        "init": "sb3",
        "n_envs": 1,
        "n_steps": settings.rollout_size,
    }
    activation_is_custom = settings.tanh_mean and "activation_fn" in settings.policy_kwargs
    if activation_is_custom or "squash_output" in settings.policy_kwargs:
        overrides = {}  # The conversions do not apply, so the model may need `ArticlePolicy`.
    if overrides and settings.tanh_mean:
        parameters, actor_layers = _convert_tanh_to_hidden_layer(parameters, settings)
        overrides["net_arch"] = SeparateLayers(pi=actor_layers, vf=settings.critic_layers)
    if overrides and settings.rescale_actions:
        parameters = _merge_action_rescaling(parameters)
    model = build_model(config.algo, [env], settings.model_copy(update=overrides), config.seed)
    set_parameters(model, parameters)
    vec_normalize = model.get_vec_normalize_env()
    if vec_normalize is None:
        vec_normalize = create_vec_normalize(DummyVecEnv([lambda: env]), settings)
        set_statistics(vec_normalize, parameters)
    return serialize_model(model, vec_normalize, config)


def serialize_model(
    model: BaseAlgorithm, vec_normalize: VecNormalize | None, config: RunConfig
) -> dict[str, bytes]:
    """Serialize `model` with its observation normalization as the features extractor.

    An off-policy model, or one with a custom extractor, needs `vecnormalize.pkl` as in plain SB3.
    Both `model` and `vec_normalize` are modified, and cannot continue training.

    :param model: The model to save.
    :param vec_normalize: The model's normalization wrapper, if it has one.
    :param config: The configuration of the run.
    :return: The contents of `model.zip` and any `vecnormalize.pkl`, by file name.
    """
    is_actor_critic = isinstance(model.policy, ActorCriticPolicy)
    can_embed = is_actor_critic and "features_extractor_class" not in model.policy_kwargs
    if vec_normalize and vec_normalize.norm_obs and can_embed:
        _set_features_extractor(model, _create_normalizing_extractor(vec_normalize))
        vec_normalize.norm_obs = False
    # `_last_original_obs` would mark the model as one that needs a separate statistics file.
    model._last_obs = model._last_original_obs = None
    attach_metadata(model, config)
    archive = io.BytesIO()
    model.save(archive)
    files = {SB3_MODEL: archive.getvalue()}
    if vec_normalize:
        vec_normalize.training = False
        files[SB3_NORMALIZER] = pickle.dumps(vec_normalize)
    return files


def _set_features_extractor(model: Any, extractor: nn.Module) -> None:
    """Install `extractor` in the policy, and a factory of copies of it in `policy_kwargs`.

    The factory consists of built-in callables: a class of this package would need the package to
    load, and a lambda would be pickled as the bytecode of one Python version.
    """
    policy = model.policy
    policy.features_extractor = extractor
    policy.pi_features_extractor = extractor
    policy.vf_features_extractor = extractor
    extractor_iterator = iter(partial(copy.deepcopy, extractor), None)
    # SB3 passes the observation space, which becomes the unused default value of `next`.
    factory = partial(next, extractor_iterator)
    model.policy_kwargs = model.policy_kwargs | {"features_extractor_class": factory}


def _create_normalizing_extractor(vec_normalize: VecNormalize) -> nn.Module:
    """Create a module of torch's own classes that computes `vec_normalize.normalize_obs`."""
    obs_rms: Any = vec_normalize.obs_rms
    n_features = len(obs_rms.mean)
    std = np.sqrt(obs_rms.var + vec_normalize.epsilon)
    # The mean is subtracted in two parts, as its float32 rounding error can exceed a small std.
    rounded_mean = obs_rms.mean.astype(np.float32)
    extractor = nn.Sequential(
        nn.Unflatten(1, (n_features, 1)),
        _create_elementwise_affine(np.ones(n_features), -rounded_mean),
        _create_elementwise_affine(1 / std, (rounded_mean - obs_rms.mean) / std),
        nn.Flatten(),
        nn.Hardtanh(-vec_normalize.clip_obs, vec_normalize.clip_obs),
    )
    vars(extractor)["features_dim"] = n_features
    return extractor


def _create_elementwise_affine(scale: Array, offset: Array) -> nn.Module:
    """Create a constant layer that computes `scale * x + offset`, as a depthwise convolution.

    Its size is linear in `len(scale)`, and SB3's orthogonal initialization skips `Conv1d`. The
    values are buffers, so optimizers skip them too.
    """
    layer = nn.Conv1d(len(scale), len(scale), kernel_size=1, groups=len(scale))
    for name, values in (("weight", scale.reshape(-1, 1, 1)), ("bias", offset)):
        delattr(layer, name)
        layer.register_buffer(name, torch.tensor(values, dtype=torch.float32))
    return layer


def _convert_tanh_to_hidden_layer(
    parameters: Arrays, settings: Settings
) -> tuple[Arrays, tuple[int, ...]]:
    """Make the tanh output layer a hidden layer, because SB3's action head is linear.

    A ReLU network approximates tanh by a piecewise linear function. Returns the new parameters and
    the actor's layer sizes.
    """
    n_actions = len(parameters["action_low"])
    weight, bias = parameters["action_net.weight"], parameters["action_net.bias"]
    head_weight: Array = np.eye(n_actions)
    head_bias = np.zeros(n_actions)
    if settings.activation_fn == "relu":
        # Each ReLU unit changes the slope at one knot. The knots are densest near 0.
        knots = 3 * np.arctanh(np.linspace(-0.99, 0.99, TANH_KNOT_COUNT))
        slopes = np.diff(np.tanh(knots)) / np.diff(knots)
        slope_changes = np.diff(slopes, prepend=0, append=0)
        weight = weight.repeat(TANH_KNOT_COUNT, axis=0)
        bias = (bias[:, None] - knots).ravel()
        head_weight = np.kron(head_weight, slope_changes)
        head_bias -= 1  # Below the first knot, tanh is −1.
    layer_name = f"mlp_extractor.policy_net.{2 * len(settings.actor_layers)}"
    updates = {f"{layer_name}.weight": weight, f"{layer_name}.bias": bias}
    updates |= {"action_net.weight": head_weight, "action_net.bias": head_bias}
    if settings.use_sde:  # gSDE's features are now the new layer, so only the mean scale is kept.
        updates["log_std"] = np.tile(parameters["log_std"].mean(axis=0), (len(bias), 1))
        updates["log_std"] -= np.log(len(bias) / n_actions)
    return parameters | updates, (*settings.actor_layers, len(bias))


def _merge_action_rescaling(parameters: Arrays) -> Arrays:
    """Merge the affine map from [−1, 1] to the action bounds into the action head and `log_std`."""
    low, high = parameters["action_low"], parameters["action_high"]
    center, half_range = (high + low) / 2, (high - low) / 2
    return parameters | {
        "action_net.weight": half_range[:, None] * parameters["action_net.weight"],
        "action_net.bias": half_range * parameters["action_net.bias"] + center,
        "log_std": parameters["log_std"] + np.log(np.maximum(half_range, 1e-9)),
    }
