"""The distribution of continuous actions: a diagonal Gaussian centered on the actor's output.

With gSDE (generalized state-dependent exploration), the noise is linear in the features f, the
actor's last hidden layer:

    action = mean + Σₕ fₕ sₕ εₕ,   so   σ² = Σₕ fₕ² sₕ²,   where s = exp(log_std), ε ~ N(0, 1).

Reusing ε for many steps makes exploration smooth. The ordinary Gaussian is the special case of one
constant feature, f = 1, with ε sampled at every step, so both share this code.

Shapes: `features` (n_features, n_samples); `log_std` (n_features, action_dim); `mean` and
`variance` (action_dim, n_samples). `indices` selects `n_samples` rows of the rollout's `actions`.
A name `d_x` means ∂loss/∂x.
"""

import math
from typing import NamedTuple

from numpy import float32

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_internal

SDE_EPSILON = 1e-6  # keeps the variance positive when all features are 0
LOG_2PI = float32(math.log(2 * math.pi))
HALF = float32(0.5)


class DiagGaussian(NamedTuple):
    """The parameters of a diagonal Gaussian for each sample, or their gradients."""

    mean: Array
    variance: Array


@jit_internal
def compute_variance(features: Array, log_std: Array, epsilon: float, variance: Array) -> None:
    """Fill `variance` with  σ² = Σₕ fₕ² sₕ² + epsilon."""
    n_features, n_samples = features.shape
    action_dim = log_std.shape[1]
    for a in range(action_dim):
        for i in range(n_samples):
            variance[a, i] = epsilon
        for h in range(n_features):
            s_squared = math.exp(float32(2) * log_std[h, a])
            for i in range(n_samples):
                variance[a, i] += features[h, i] * features[h, i] * s_squared


@jit_internal
def accumulate_log_std_gradient(
    features: Array, log_std: Array, d_variance: Array, d_log_std: Array
) -> None:
    """Add the gradient to `d_log_std`, using  ∂σ²/∂log_std = 2 f² s².

    As in SB3, no gradient flows from the variance into the features.
    """
    for a in range(len(d_variance)):
        for h in range(len(features)):
            total = float32(0)
            for i in range(features.shape[1]):
                total += d_variance[a, i] * features[h, i] * features[h, i]
            d_log_std[h, a] += 2 * math.exp(float32(2) * log_std[h, a]) * total


@jit_internal
def compute_log_prob_and_entropy(
    actions: Array, indices: Array, distribution: DiagGaussian, log_probs: Array
) -> float:
    """Fill `log_probs` with each sample's log π(action), and return the sum of the entropies.

    Both are sums over the action dimensions:

        log π = −½ [(action − mean)² / σ² + log 2πσ²];   entropy = ½ [1 + log 2πσ²]
    """
    mean, variance = distribution
    entropy = 0.0
    cached_variance = float32(-1)
    log_normalizer = float32(0)
    for i in range(len(indices)):
        log_probs[i] = 0
    for a in range(len(mean)):
        for i in range(len(indices)):
            # Cache the slow logarithm: without gSDE, every sample has the same variance.
            if variance[a, i] != cached_variance:
                cached_variance = variance[a, i]
                log_normalizer = LOG_2PI + math.log(cached_variance)
            residual = actions[indices[i], a] - mean[a, i]
            log_probs[i] -= HALF * (residual * residual / cached_variance + log_normalizer)
            entropy += 0.5 * (1 + float(log_normalizer))
    return entropy


@jit_internal
def compute_distribution_gradient(
    actions: Array,
    indices: Array,
    distribution: DiagGaussian,
    d_log_probs: Array,
    d_entropy: float,
    d_distribution: DiagGaussian,
) -> None:
    """Fill `d_distribution` with ∂loss/∂mean and ∂loss/∂σ².

    With the residual  e = action − mean:

        ∂log π/∂mean = e / σ²;   ∂log π/∂σ² = (e²/σ² − 1) / 2σ²;   ∂entropy/∂σ² = 1 / 2σ²
    """
    mean, variance = distribution
    d_mean, d_variance = d_distribution
    for a in range(len(mean)):
        for i in range(len(indices)):
            residual = actions[indices[i], a] - mean[a, i]
            precision = float32(1) / variance[a, i]
            d_mean[a, i] = d_log_probs[i] * residual * precision
            squared_z_minus_one = residual * residual * precision - float32(1)
            d_variance[a, i] = (
                HALF * precision * (d_log_probs[i] * squared_z_minus_one + float32(d_entropy))
            )
