"""Running normalization of observations and rewards, equivalent to SB3's `VecNormalize`.

`statistics` is an array of shape (3, n_features), whose rows are the mean, variance and count.
"""

import math

import numpy as np

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_cached, jit_internal
from mountaincar_ppo.policies.conventions import CLIP, VARIANCE_EPSILON

STATISTIC_NAMES = ("mean", "var", "count")  # as in SB3's `RunningMeanStd`
MEAN, VARIANCE, COUNT = range(3)


def create_statistics(n_features: int) -> Array:
    """Create statistics with SB3's initial values: mean 0, variance 1 and count 1e-4."""
    return np.repeat([[0.0], [1.0], [1e-4]], n_features, axis=1)


@jit_cached
def update_statistics(statistics: Array, batch: Array) -> None:
    """Update `statistics` in place with each row x of `batch`, by Welford's algorithm.

    delta = x − mean;   mean += delta / count;   var += (delta (x − mean) − var) / count
    """
    for i in range(len(batch)):
        for j in range(batch.shape[1]):
            mean = statistics[MEAN, j]
            variance = statistics[VARIANCE, j]
            count = statistics[COUNT, j] + 1
            delta = batch[i, j] - mean
            mean += delta / count
            statistics[MEAN, j] = mean
            statistics[VARIANCE, j] = variance + (delta * (batch[i, j] - mean) - variance) / count
            statistics[COUNT, j] = count


@jit_cached
def normalize_observations(statistics: Array, observations: Array, out: Array) -> None:
    """Fill `out` with the standardized and clipped `observations`."""
    for j in range(observations.shape[1]):
        for i in range(len(observations)):
            centered = observations[i, j] - statistics[MEAN, j]
            out[i, j] = scale_and_clip(centered, statistics[VARIANCE, j])


@jit_cached
def normalize_rewards(
    statistics: Array, returns: Array, rewards: Array, dones: Array, gamma: float
) -> None:
    """Divide `rewards` in place by the running standard deviation of the discounted return.

    The mean is not subtracted, because that would change the return of longer episodes.

    :param statistics: Statistics of the discounted return, updated in place.
    :param returns: Discounted return of each episode in progress, shape (n_envs, 1), updated in
        place.
    :param rewards: Shape (n_steps, n_envs).
    :param dones: Whether each step ended its episode, shape (n_steps, n_envs).
    :param gamma: Discount factor.
    """
    for t in range(len(rewards)):
        for env_index in range(len(returns)):
            returns[env_index, 0] = gamma * returns[env_index, 0] + rewards[t, env_index]
        update_statistics(statistics, returns)
        for env_index in range(len(returns)):
            rewards[t, env_index] = scale_and_clip(rewards[t, env_index], statistics[VARIANCE, 0])
            if dones[t, env_index]:
                returns[env_index, 0] = 0.0


@jit_internal
def scale_and_clip(x: float, variance: float) -> float:
    """Divide `x` by the standard deviation, and clip the result to ±`CLIP`."""
    x = x / math.sqrt(variance + VARIANCE_EPSILON)
    # Unlike `min` and `max`, comparisons propagate NaN, so that `require_finite` can report it.
    if x > CLIP:
        return CLIP
    if x < -CLIP:
        return -CLIP
    return x
