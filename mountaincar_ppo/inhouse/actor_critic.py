"""The actor-critic policy: parameter layout, initialization and evaluation."""

import math
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import Spaces
from mountaincar_ppo.inhouse import categorical, distributions
from mountaincar_ppo.inhouse.distributions import DiagGaussian
from mountaincar_ppo.inhouse.network import (
    LINEAR,
    RELU,
    TANH,
    Network,
    count_parameters,
    create_network,
    forward,
)
from mountaincar_ppo.numerics.arrays import Array, Arrays, allocate_aligned
from mountaincar_ppo.numerics.blas import BLAS_THRESHOLDS, view_as_matrix
from mountaincar_ppo.numerics.jit import jit_cached, jit_internal
from mountaincar_ppo.policies.conventions import get_layer_names

# Samples per forward pass. Small tiles stay in the CPU cache; larger ones amortize the cost where
# BLAS packs the weights on every call.
TILE_SIZE = 64 if BLAS_THRESHOLDS.small_matrix_max_ops else 256
ONES, VARIANCE, D_VARIANCE, PROBS, LOG_PROBS, D_LOG_PROBS = SCRATCH_ROWS = range(6)


class ActorCritic(NamedTuple):
    """The actor, the critic and `log_std`, as views of `parameters` and `gradient`."""

    parameters: Array  # concatenation of the actor's, the critic's and `log_std`
    gradient: Array
    actor: Network
    critic: Network
    log_std: Array  # empty if `is_discrete`
    d_log_std: Array
    is_discrete: bool  # whether the actor outputs logits instead of the mean of a Gaussian
    use_sde: bool
    scratch: Array  # intermediate results of one tile, indexed by `SCRATCH_ROWS`


def create_actor_critic(
    spaces: Spaces, settings: Settings, rng: np.random.Generator
) -> ActorCritic:
    """Create and initialize a policy.

    :param spaces: Observation and action dimensions.
    :param settings: Architecture and initialization scheme.
    :param rng: Generator for the initial weights.
    :return: The untrained policy.
    """
    actor_sizes = [spaces.n_observations, *settings.actor_layers, spaces.n_outputs]
    critic_sizes = [spaces.n_observations, *settings.critic_layers, 1]
    n_features = settings.actor_layers[-1] if settings.use_sde else 1
    log_std_shape = (n_features if spaces.is_continuous else 0, spaces.n_outputs)
    split_indices = np.cumsum([count_parameters(actor_sizes), count_parameters(critic_sizes)])
    n_parameters = split_indices[-1] + math.prod(log_std_shape)
    parameters = allocate_aligned(n_parameters)
    gradient = allocate_aligned(n_parameters)
    actor, critic, log_std = np.split(parameters, split_indices)
    d_actor, d_critic, d_log_std = np.split(gradient, split_indices)

    hidden_activation = RELU if settings.activation_fn == "relu" else TANH
    mean_activation = TANH if settings.tanh_mean else LINEAR
    actor_activations = [hidden_activation] * len(settings.actor_layers) + [mean_activation]
    critic_activations = [hidden_activation] * len(settings.critic_layers) + [LINEAR]
    max_samples = max(TILE_SIZE, settings.n_envs)
    policy = ActorCritic(
        parameters=parameters,
        gradient=gradient,
        actor=create_network(actor_sizes, actor_activations, actor, d_actor, max_samples),
        critic=create_network(critic_sizes, critic_activations, critic, d_critic, max_samples),
        log_std=log_std.reshape(log_std_shape),
        d_log_std=d_log_std.reshape(log_std_shape),
        is_discrete=not spaces.is_continuous,
        use_sde=settings.use_sde,
        scratch=np.ones((len(SCRATCH_ROWS), TILE_SIZE * spaces.n_outputs), np.float32),
    )
    policy.log_std[:] = settings.log_std_init
    _init_weights(get_named_parameters(policy, parameters, settings), settings, rng)
    return policy


def get_named_parameters(policy: ActorCritic, vector: Array, settings: Settings) -> Arrays:
    """Split a flat vector into views with the names and shapes of SB3's `state_dict`.

    :param policy: Policy that defines the layout.
    :param vector: `policy.parameters`, `policy.gradient` or another vector of that length.
    :param settings: Settings that `policy` was created with.
    :return: Writable views of `vector`, by parameter name.
    """
    views = {}
    if not policy.is_discrete:
        log_std = vector[-policy.log_std.size :]
        views["log_std"] = log_std.reshape(policy.log_std.shape) if policy.use_sde else log_std
    offset = 0
    for network, names in zip(
        (policy.actor, policy.critic), get_layer_names(settings), strict=True
    ):
        for name, layer in zip(names, network.layers, strict=True):
            weights_and_bias = view_as_matrix(vector, offset, layer.n_in + 1, layer.n_out)
            views[f"{name}.weight"] = weights_and_bias[:-1].T
            views[f"{name}.bias"] = weights_and_bias[-1]
            offset += weights_and_bias.size
    return views


@jit_internal
def compute_log_prob_and_entropy(
    policy: ActorCritic,
    latent: Array,
    outputs: Array,
    actions: Array,
    indices: Array,
    log_probs: Array,
) -> float:
    """Evaluate the action distribution for up to `TILE_SIZE` samples.

    :param policy: Policy whose `scratch` receives the results that the backward pass needs.
    :param latent: The actor's last hidden layer, from `forward`.
    :param outputs: The actor's output, from `forward`: the logits or the mean.
    :param actions: The rollout's actions.
    :param indices: The rows of `actions` that `forward` evaluated.
    :param log_probs: Output buffer for log π of each action.
    :return: Sum of the entropies.
    """
    n_outputs, n_samples = outputs.shape
    if policy.is_discrete:
        probs = view_as_matrix(policy.scratch[PROBS], 0, n_outputs, n_samples)
        return categorical.compute_log_prob_and_entropy(actions, indices, outputs, probs, log_probs)
    features = latent if policy.use_sde else view_as_matrix(policy.scratch[ONES], 0, 1, n_samples)
    variance = view_as_matrix(policy.scratch[VARIANCE], 0, n_outputs, n_samples)
    epsilon = distributions.SDE_EPSILON if policy.use_sde else 0.0
    distributions.compute_variance(features, policy.log_std, epsilon, variance)
    gaussian = DiagGaussian(outputs, variance)
    return distributions.compute_log_prob_and_entropy(actions, indices, gaussian, log_probs)


@jit_internal
def backpropagate_distribution(
    policy: ActorCritic,
    latent: Array,
    outputs: Array,
    actions: Array,
    indices: Array,
    d_log_probs: Array,
    d_entropy: float,
    d_outputs: Array,
) -> None:
    """Run the backward pass of `compute_log_prob_and_entropy`, with the same first five arguments.

    From ∂loss/∂log π and ∂loss/∂entropy, fill `d_outputs` and add to `policy.d_log_std`.
    """
    n_outputs, n_samples = outputs.shape
    if policy.is_discrete:
        probs = view_as_matrix(policy.scratch[PROBS], 0, n_outputs, n_samples)
        categorical.compute_logits_gradient(
            actions, indices, outputs, probs, d_log_probs, d_entropy, d_outputs
        )
        return
    features = latent if policy.use_sde else view_as_matrix(policy.scratch[ONES], 0, 1, n_samples)
    variance = view_as_matrix(policy.scratch[VARIANCE], 0, n_outputs, n_samples)
    d_variance = view_as_matrix(policy.scratch[D_VARIANCE], 0, n_outputs, n_samples)
    gaussian, d_gaussian = DiagGaussian(outputs, variance), DiagGaussian(d_outputs, d_variance)
    distributions.compute_distribution_gradient(
        actions, indices, gaussian, d_log_probs, d_entropy, d_gaussian
    )
    distributions.accumulate_log_std_gradient(
        features, policy.log_std, d_variance, policy.d_log_std
    )


def evaluate_actions(
    policy: ActorCritic, observations: Array, actions: Array
) -> tuple[Array, Array]:
    """Compute the value of each observation and the log-probability of each action.

    :param policy: Policy to evaluate.
    :param observations: Shape (n_observations, observation_dim).
    :param actions: Actions taken in the first `len(actions)` observations.
    :return: The values and the log-probabilities.
    """
    values = np.empty(len(observations), np.float32)
    log_probs = np.empty(len(actions), np.float32)
    _evaluate_actions(policy, observations, actions, np.arange(len(values)), values, log_probs)
    return values, log_probs


@jit_cached
def _evaluate_actions(
    policy: ActorCritic,
    observations: Array,
    actions: Array,
    indices: Array,
    values: Array,
    log_probs: Array,
) -> None:
    """Fill `values` and `log_probs`, one tile at a time."""
    for start in range(0, len(values), TILE_SIZE):
        _, tile_values = forward(policy.critic, observations, indices[start : start + TILE_SIZE])
        for i in range(tile_values.shape[1]):
            values[start + i] = tile_values[0, i]
    for start in range(0, len(actions), TILE_SIZE):
        tile = indices[start : min(start + TILE_SIZE, len(actions))]
        latent, outputs = forward(policy.actor, observations, tile)
        compute_log_prob_and_entropy(policy, latent, outputs, actions, tile, log_probs[start:])


def _init_weights(parameters: Arrays, settings: Settings, rng: np.random.Generator) -> None:
    """Initialize the layers among the named `parameters` in place, as `settings.init` specifies."""
    output_gains = {"action_net": 0.01, "value_net": 1.0} if settings.init == "sb3" else {}
    actor_names, critic_names = get_layer_names(settings)
    for name in actor_names + critic_names:
        weight = parameters[f"{name}.weight"].T
        bias = parameters[f"{name}.bias"]
        if settings.init == "torch":
            bound = 1 / math.sqrt(len(weight))
            weight[:] = rng.uniform(-bound, bound, weight.shape)
            bias[:] = rng.uniform(-bound, bound, bias.shape)
        else:
            gain = output_gains.get(name, math.sqrt(2))
            weight[:] = gain * sample_orthogonal_matrix(*weight.shape, rng=rng)


def sample_orthogonal_matrix(n_rows: int, n_columns: int, *, rng: np.random.Generator) -> Array:
    """Sample uniformly a matrix with orthonormal rows or columns, whichever are fewer."""
    q, r = np.linalg.qr(rng.standard_normal((max(n_rows, n_columns), min(n_rows, n_columns))))
    q *= np.sign(np.diag(r))  # The sign convention of QR would bias the distribution.
    return q if n_rows >= n_columns else q.T
