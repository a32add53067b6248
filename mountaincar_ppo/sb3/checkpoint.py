"""The training state of an SB3 model as NumPy arrays.

SB3's `save` uses pickle, and omits the random number generators and the normalization statistics.
"""

import io
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecNormalize

from mountaincar_ppo.envs.spaces import create_action_space
from mountaincar_ppo.numerics.arrays import Array, Arrays, add_prefix, extract_prefixed

RMS_FIELDS = ("mean", "var", "count")
SDE_MATRICES = ("exploration_mat", "exploration_matrices")


def get_parameters(model: Any) -> Arrays:
    """Return the weights and the normalization statistics of `model`."""
    arrays = get_policy_parameters(model.policy, model.get_vec_normalize_env())
    if "features_extractor_class" in model.policy_kwargs:  # It may read the bounds.
        space = model.observation_space
        arrays["observation_bounds"] = np.nan_to_num(np.array([space.low, space.high], np.float32))
    return arrays


def get_policy_parameters(policy: Any, vec_normalize: VecNormalize | None) -> Arrays:
    """Return the weights of `policy`, and the statistics of `vec_normalize` or initial ones."""
    arrays = _to_numpy(policy.state_dict())
    for name, shape in (("obs_rms", policy.observation_space.shape), ("ret_rms", ())):
        rms = getattr(vec_normalize, name, RunningMeanStd(shape=shape))
        arrays |= {f"{name}.{field}": np.asarray(getattr(rms, field)) for field in RMS_FIELDS}
    return arrays


def get_stored_spaces(arrays: Arrays) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """Return the observation and action spaces of the result of `get_parameters`."""
    unbounded = np.full(len(arrays["obs_rms.mean"]), np.inf, np.float32)
    low, high = arrays.get("observation_bounds", (-unbounded, unbounded))
    action_space = create_action_space(arrays["action_low"], arrays["action_high"])
    return gym.spaces.Box(low, high), action_space


def set_parameters(model: Any, arrays: Arrays) -> None:
    """Load the weights and the normalization statistics in `arrays` into `model`."""
    policy = model.policy
    policy.load_state_dict({name: torch.tensor(arrays[name]) for name in policy.state_dict()})
    if hasattr(model, "delta_std"):  # ARS trains a copy of the weights.
        model.weights = torch.nn.utils.parameters_to_vector(policy.parameters()).detach()
    if vec_normalize := model.get_vec_normalize_env():
        set_statistics(vec_normalize, arrays)


def set_statistics(vec_normalize: VecNormalize, arrays: Arrays) -> None:
    """Load the running statistics in `arrays` into `vec_normalize`."""
    names = ["obs_rms", "ret_rms"] if vec_normalize.norm_obs else ["ret_rms"]
    for name in names:
        for field in RMS_FIELDS:
            setattr(getattr(vec_normalize, name), field, arrays[f"{name}.{field}"][()])


def get_training_state(model: Any, is_customized: bool = False) -> Arrays:
    """Return the state that an exact resume needs.

    Call this at the start of a rollout, when SB3 has sampled the gSDE matrices and no action.
    `is_customized` selects a general format, for other optimizers than one Adam.
    """
    _, key, *position = np.random.get_state(legacy=True)
    state = get_parameters(model) | {
        "counters": np.array([model.num_timesteps, model._n_updates]),
        "episode_starts": model._last_episode_starts,
        "torch_generator": torch.get_rng_state().numpy(),
        "numpy_key": np.array(key),
        "numpy_position": np.array(position),
    }
    if is_customized:
        state |= _get_general_state(model)
    else:
        for index, moments in model.policy.optimizer.state_dict()["state"].items():
            state |= add_prefix(f"adam.{index}.", _to_numpy(moments))
    if vec_normalize := model.get_vec_normalize_env():
        state["returns"] = vec_normalize.returns
    if model.use_sde and hasattr(model.policy, "action_dist"):
        state |= _to_numpy({name: getattr(model.policy.action_dist, name) for name in SDE_MATRICES})
    if hasattr(model, "_last_lstm_states"):
        state["lstm"] = np.array(
            [[tensor.numpy() for tensor in pair] for pair in model._last_lstm_states]
        )
    return state


def restore_training_state(model: Any, state: Arrays, raw_observations: Array) -> None:
    """Restore all of `state` except the random number generators and the gSDE matrices."""
    set_parameters(model, state)
    if "torch_state" in state:
        _restore_general_state(model, state)
    else:
        adam = model.policy.optimizer.state_dict()
        for index in adam["param_groups"][0]["params"]:
            if moments := extract_prefixed(f"adam.{index}.", state):  # TRPO's actor has none.
                adam["state"][index] = {key: torch.tensor(each) for key, each in moments.items()}
        model.policy.optimizer.load_state_dict(adam)
    model.num_timesteps, model._n_updates = state["counters"].tolist()
    model._last_episode_starts = state["episode_starts"]
    model._last_obs = raw_observations.astype(model.observation_space.dtype)
    if vec_normalize := model.get_vec_normalize_env():
        vec_normalize.returns = state["returns"]
        # SB3 sets these only when it resets the environment, which a resumed run skips.
        model._last_original_obs = vec_normalize.old_obs = model._last_obs
        model._last_obs = vec_normalize.normalize_obs(model._last_obs)
    if hasattr(model, "_last_lstm_states"):
        actor, critic = torch.tensor(state["lstm"])
        model._last_lstm_states = RNNStates(tuple(actor), tuple(critic))


def restore_rng_state(model: Any, state: Arrays) -> None:
    """Restore the random number generators and the gSDE matrices.

    Call this at the start of the first rollout, after SB3 has sampled new gSDE matrices.
    """
    torch.set_rng_state(torch.tensor(state["torch_generator"]))
    position, has_gaussian, gaussian = state["numpy_position"]
    np.random.set_state(("MT19937", state["numpy_key"], int(position), int(has_gaussian), gaussian))
    if SDE_MATRICES[0] in state:
        for name in SDE_MATRICES:
            setattr(model.policy.action_dist, name, torch.tensor(state[name]))


def _get_general_state(model: Any) -> Arrays:
    """Return every optimizer and tensor that SB3's `save` stores, and the replay buffer."""
    _, variable_names = model._get_torch_save_params()
    variables = {name: recursive_getattr(model, name) for name in variable_names}
    file = io.BytesIO()
    torch.save((model.get_parameters(), variables), file)
    state = {"torch_state": np.frombuffer(file.getvalue(), np.uint8)}
    if buffer := getattr(model, "replay_buffer", None):
        state["replay_position"] = np.array([buffer.pos, buffer.full])
        for name, array in vars(buffer).items():
            if isinstance(array, np.ndarray):
                state[f"replay.{name}"] = array[: buffer.size()]
    return state


def _restore_general_state(model: Any, state: Arrays) -> None:
    # `weights_only` restricts the file to tensors and containers, so it runs no code.
    parameters, variables = torch.load(io.BytesIO(state["torch_state"].data), weights_only=True)
    model.set_parameters(parameters)
    for name, tensor in variables.items():
        if tensor is not None:
            recursive_getattr(model, name).data = tensor.data
    if buffer := getattr(model, "replay_buffer", None):
        buffer.pos, is_full = state["replay_position"].tolist()
        buffer.full = bool(is_full)
        for name, array in extract_prefixed("replay.", state).items():
            getattr(buffer, name)[: len(array)] = array


def _to_numpy(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}
