"""The PPO update: all epochs and minibatches in one compiled call."""

from typing import NamedTuple

import numpy as np

from mountaincar_ppo.inhouse import losses
from mountaincar_ppo.inhouse.actor_critic import (
    D_LOG_PROBS,
    LOG_PROBS,
    TILE_SIZE,
    ActorCritic,
    backpropagate_distribution,
    compute_log_prob_and_entropy,
)
from mountaincar_ppo.inhouse.adam import Adam, apply_adam_step, clip_grad_norm
from mountaincar_ppo.inhouse.losses import Batch
from mountaincar_ppo.inhouse.network import backward, forward
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.blas import view_as_matrix
from mountaincar_ppo.numerics.jit import jit_cached, jit_internal

# The metrics of one minibatch, under SB3's names.
METRIC_NAMES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")
APPROX_KL = METRIC_NAMES.index("approx_kl")


class Hyperparameters(NamedTuple):
    """The settings of one update, with each schedule evaluated at the current timestep."""

    batch_size: int
    learning_rate: float
    clip_range: float
    clip_range_vf: float
    ent_coef: float
    vf_coef: float
    max_grad_norm: float
    max_kl: float
    normalize_advantage: bool
    bounds_loss_coef: float


@jit_cached
def run_epochs(
    policy: ActorCritic,
    adam: Adam,
    batch: Batch,
    permutations: Array,
    hyperparameters: Hyperparameters,
    metrics: Array,
) -> int:
    """Take one gradient step per minibatch, and stop early if the KL divergence exceeds `max_kl`.

    :param policy: Policy whose parameters are updated in place.
    :param adam: Optimizer state, updated in place.
    :param batch: Training data.
    :param permutations: Order of the rows of `batch` in each epoch, shape (n_epochs, n_samples).
    :param hyperparameters: Settings of this update.
    :param metrics: Zeroed output buffer, shape (n_epochs, minibatches per epoch, n_metrics).
    :return: Number of minibatches evaluated, including one that triggered early stopping.
    """
    batch_size = hyperparameters.batch_size
    n_minibatches = 0
    for epoch in range(len(permutations)):
        for index in range(metrics.shape[1]):
            minibatch = permutations[epoch][index * batch_size : (index + 1) * batch_size]
            compute_gradient(policy, batch, minibatch, hyperparameters, metrics[epoch, index])
            n_minibatches += 1
            if metrics[epoch, index, APPROX_KL] > hyperparameters.max_kl:
                return n_minibatches
            clip_grad_norm(policy.gradient, hyperparameters.max_grad_norm)
            apply_adam_step(adam, policy.parameters, policy.gradient, hyperparameters.learning_rate)
    return n_minibatches


@jit_internal
def compute_gradient(
    policy: ActorCritic,
    batch: Batch,
    minibatch: Array,
    hyperparameters: Hyperparameters,
    metrics: Array,
) -> None:
    """Compute the gradient of the mean loss of one minibatch.

        loss = policy loss + vf_coef × value loss − ent_coef × entropy
               + bounds_loss_coef × bounds loss

    :param policy: Policy whose `gradient` is overwritten.
    :param batch: Training data.
    :param minibatch: Indices of the rows of `batch` to use.
    :param hyperparameters: Settings of this update.
    :param metrics: Zeroed output buffer, in the order of `METRIC_NAMES`.
    """
    for i in range(len(policy.gradient)):
        policy.gradient[i] = 0
    minibatch_size = len(minibatch)
    advantage_mean_and_scale = (0.0, 1.0)
    if hyperparameters.normalize_advantage:
        advantage_mean_and_scale = losses.compute_mean_and_scale(batch.advantages, minibatch)
    clip_range, clip_range_vf = hyperparameters.clip_range, hyperparameters.clip_range_vf
    d_entropy = -hyperparameters.ent_coef / minibatch_size
    value_weight = hyperparameters.vf_coef / minibatch_size
    bounds_weight = hyperparameters.bounds_loss_coef / minibatch_size
    actor, critic = policy.actor, policy.critic
    output_offset, value_offset = actor.layers[-1].output_offset, critic.layers[-1].output_offset
    log_probs = policy.scratch[LOG_PROBS]
    d_log_probs = policy.scratch[D_LOG_PROBS]

    for start in range(0, minibatch_size, TILE_SIZE):
        indices = minibatch[start : start + TILE_SIZE]
        n_samples = len(indices)

        # Actor, forward pass.
        latent, outputs = forward(actor, batch.observations, indices)
        entropy = compute_log_prob_and_entropy(
            policy, latent, outputs, batch.actions, indices, log_probs
        )
        policy_loss, approx_kl, n_clipped = losses.compute_policy_loss(
            log_probs, batch, indices, advantage_mean_and_scale, clip_range, d_log_probs
        )

        # Actor, backward pass: the same operations in reverse order.
        for i in range(n_samples):
            d_log_probs[i] *= np.float32(1 / minibatch_size)
        d_outputs = view_as_matrix(actor.d_activations, output_offset, len(outputs), n_samples)
        backpropagate_distribution(
            policy, latent, outputs, batch.actions, indices, d_log_probs, d_entropy, d_outputs
        )
        if bounds_weight > 0:
            losses.add_bounds_loss_gradient(outputs, bounds_weight, d_outputs)
        backward(actor, n_samples)

        # Critic, both passes.
        _, values = forward(critic, batch.observations, indices)
        d_values = view_as_matrix(critic.d_activations, value_offset, 1, n_samples)
        value_loss = losses.compute_value_loss(
            values, batch, indices, clip_range_vf, value_weight, d_values
        )
        backward(critic, n_samples)

        tile_sums = policy_loss, value_loss, -entropy, approx_kl, float(n_clipped)
        for i in range(len(tile_sums)):
            metrics[i] += tile_sums[i] / minibatch_size
