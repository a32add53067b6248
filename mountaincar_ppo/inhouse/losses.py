"""PPO's loss terms and their gradients, for the rows `indices` of a batch.

Each loss is a sum over the samples, and the caller divides it by the minibatch size.
"""

import math
from typing import NamedTuple

from numpy import float32

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_internal


class Batch(NamedTuple):
    """The training data from one rollout, with one row per step. The names are SB3's."""

    observations: Array
    actions: Array
    log_probs: Array  # under the policy that collected the rollout
    advantages: Array
    returns: Array
    values: Array  # likewise


@jit_internal
def compute_policy_loss(
    log_probs: Array,
    batch: Batch,
    indices: Array,
    advantage_mean_and_scale: tuple[float, float],
    clip_range: float,
    d_log_probs: Array,
) -> tuple[float, float, int]:
    """Compute the clipped surrogate loss and its gradient.

        loss = −min(ρ Â, clip(ρ, 1 − c, 1 + c) Â),   where ρ = π / π_old

    Since ∂ρ/∂log π = ρ, a sample's gradient is −ρ Â. It is zero where the clipped term is the
    minimum, which keeps the policy close to the one that collected the data.

    :param log_probs: log π of each selected action under the current policy.
    :param batch: Training data.
    :param indices: Selected rows of `batch`.
    :param advantage_mean_and_scale: Normalization of the advantages: Â = (A − mean) × scale.
    :param clip_range: The clipping parameter c.
    :param d_log_probs: Output buffer for ∂loss/∂log π.
    :return: Sums of the loss and of an estimate of KL(π_old ‖ π), and the count of |ρ − 1| > c.
    """
    mean, scale = advantage_mean_and_scale
    loss, approx_kl, n_clipped = 0.0, 0.0, 0
    for i in range(len(indices)):
        advantage = (batch.advantages[indices[i]] - mean) * scale
        log_ratio = log_probs[i] - batch.log_probs[indices[i]]
        ratio = math.exp(log_ratio)
        unclipped = ratio * advantage
        clipped = min(max(ratio, 1 - clip_range), 1 + clip_range) * advantage
        loss -= min(unclipped, clipped)
        d_log_probs[i] = 0.0 if clipped < unclipped else -unclipped
        approx_kl += ratio - 1 - log_ratio
        if abs(ratio - 1) > clip_range:
            n_clipped += 1
    return loss, approx_kl, n_clipped


@jit_internal
def compute_mean_and_scale(advantages: Array, indices: Array) -> tuple[float, float]:
    """Return the mean and 1 / (sample standard deviation + 1e-8) of the selected `advantages`.

    As in SB3, a single sample is not normalized, because its standard deviation is undefined.
    """
    n_samples = len(indices)
    if n_samples == 1:
        return 0.0, 1.0
    total = 0.0
    for i in range(n_samples):
        total += advantages[indices[i]]
    mean = total / n_samples
    sum_of_squares = 0.0
    for i in range(n_samples):
        sum_of_squares += (advantages[indices[i]] - mean) * (advantages[indices[i]] - mean)
    return mean, 1 / (math.sqrt(sum_of_squares / (n_samples - 1)) + 1e-8)


@jit_internal
def compute_value_loss(
    values: Array,
    batch: Batch,
    indices: Array,
    clip_range_vf: float,
    weight: float,
    d_values: Array,
) -> float:
    """Compute the value loss  (V − R)²  and its gradient.

    :param values: The critic's current output V, shape (1, n_samples).
    :param batch: Training data, with the returns R.
    :param indices: Selected rows of `batch`.
    :param clip_range_vf: V is clipped to this distance from its old value, with zero gradient.
    :param weight: Factor applied to the gradient only.
    :param d_values: Output buffer for ∂(weight × loss)/∂V.
    :return: Sum of the loss.
    """
    loss = 0.0
    for i in range(len(indices)):
        old_value = batch.values[indices[i]]
        change = values[0, i] - old_value
        is_in_range = abs(change) <= clip_range_vf
        if is_in_range:
            value = values[0, i]
        else:
            value = old_value + float32(math.copysign(clip_range_vf, change))
        error = value - batch.returns[indices[i]]
        loss += error * error
        d_values[0, i] = weight * 2 * error if is_in_range else 0.0
    return loss


@jit_internal
def add_bounds_loss_gradient(mean: Array, weight: float, d_mean: Array) -> None:
    """Add the gradient of  weight × Σ max(|mean| − 1, 0)²  to `d_mean`.

    Far outside the action bounds, every sample is clipped to the same action. The policy loss
    then has no gradient in expectation, so only this term moves the mean back.
    """
    for a in range(len(mean)):
        for i in range(mean.shape[1]):
            excess = mean[a, i] - min(max(mean[a, i], float32(-1)), float32(1))
            d_mean[a, i] += float32(2 * weight) * excess
