"""SB3's `train/*` metrics, computed from the results of an update."""

import math

import numpy as np

from mountaincar_ppo.inhouse.actor_critic import ActorCritic
from mountaincar_ppo.inhouse.losses import Batch
from mountaincar_ppo.inhouse.update import APPROX_KL, METRIC_NAMES, Hyperparameters
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_cached, jit_internal

METRIC_TAGS = tuple(f"train/{name}" for name in METRIC_NAMES)


def summarize_update(
    policy: ActorCritic,
    batch: Batch,
    hyperparameters: Hyperparameters,
    minibatch_metrics: Array,
    n_minibatches: int,
) -> dict[str, float]:
    """Reduce the metrics of the minibatches as SB3 does, and add those of the whole update.

    `loss` is the last minibatch's, and `approx_kl` is the mean of the last epoch. The other losses
    and `clip_fraction` are means over the whole update.

    :param policy: The updated policy.
    :param batch: Training data.
    :param hyperparameters: Settings of the update.
    :param minibatch_metrics: Shape (n_epochs, minibatches per epoch, n_metrics).
    :param n_minibatches: Number of minibatches evaluated. The remaining rows are zero.
    :return: The metrics, by TensorBoard tag.
    """
    last_epoch, last_index = divmod(n_minibatches - 1, minibatch_metrics.shape[1])
    policy_loss, value_loss, entropy_loss, *_ = minibatch_metrics[last_epoch, last_index].tolist()
    means = np.zeros(len(METRIC_TAGS))
    explained_variance, std = _reduce_arrays(
        minibatch_metrics, last_epoch, n_minibatches, batch, policy.log_std, means
    )
    metrics = dict(zip(METRIC_TAGS, means.tolist(), strict=True))
    vf_coef, ent_coef = hyperparameters.vf_coef, hyperparameters.ent_coef
    metrics["train/loss"] = policy_loss + vf_coef * value_loss + ent_coef * entropy_loss
    metrics["train/explained_variance"] = explained_variance
    if not policy.is_discrete:
        metrics["train/std"] = std
    metrics["train/learning_rate"] = hyperparameters.learning_rate
    metrics["train/clip_range"] = hyperparameters.clip_range
    if hyperparameters.clip_range_vf < math.inf:
        metrics["train/clip_range_vf"] = hyperparameters.clip_range_vf
    return metrics


@jit_cached
def _reduce_arrays(
    minibatch_metrics: Array,
    last_epoch: int,
    n_minibatches: int,
    batch: Batch,
    log_std: Array,
    means: Array,
) -> tuple[float, float]:
    """Fill the zeroed `means`, and return the explained variance and the mean of exp(`log_std`).

    The explained variance  1 − Var(R − V) / Var(R)  is 1 for a perfect critic and 0 for a constant.
    On a short rollout, the overhead of one NumPy call per reduction would exceed the arithmetic.
    """
    _, minibatches_per_epoch, n_metrics = minibatch_metrics.shape
    n_in_last_epoch = n_minibatches - last_epoch * minibatches_per_epoch
    for epoch in range(last_epoch + 1):
        for index in range(minibatches_per_epoch):
            for j in range(n_metrics):
                if j != APPROX_KL:
                    means[j] += minibatch_metrics[epoch, index, j] / n_minibatches
                elif epoch == last_epoch:
                    means[j] += minibatch_metrics[epoch, index, j] / n_in_last_epoch

    std = 0.0
    for value in log_std.flat:
        std += math.exp(value) / log_std.size

    return_variance = _compute_variance(batch.returns)
    if return_variance == 0:
        return math.nan, std
    return 1 - _compute_variance(batch.advantages) / return_variance, std


@jit_internal
def _compute_variance(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    mean = total / len(values)
    sum_of_squares = 0.0
    for i in range(len(values)):
        sum_of_squares += (values[i] - mean) * (values[i] - mean)
    return sum_of_squares / len(values)
