"""The distribution of discrete actions: a softmax over the actor's outputs, the logits z.

    log pₖ = zₖ − log Σⱼ exp zⱼ

Shapes: `logits` and `probs` (n_actions, n_samples). `indices` selects `n_samples` rows of the
rollout's `actions`, whose single column holds the index of the action, as in SB3's buffer.
A name `d_x` means ∂loss/∂x.
"""

import math

from numpy import float32

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_internal


@jit_internal
def sample_action(logits: Array, sample_index: int, gumbel_noise: Array) -> int:
    """Return  argmaxₖ (zₖ + gₖ)  for one column of `logits`.

    With independent standard Gumbel noise g, the result is k with probability pₖ (the Gumbel-max
    trick). The noise does not depend on the logits, so a whole rollout's is sampled in advance.
    """
    action = 0
    for k in range(1, len(logits)):
        maximum = logits[action, sample_index] + gumbel_noise[action]
        if logits[k, sample_index] + gumbel_noise[k] > maximum:
            action = k
    return action


@jit_internal
def compute_log_prob_and_entropy(
    actions: Array, indices: Array, logits: Array, probs: Array, log_probs: Array
) -> float:
    """Fill `log_probs` with each sample's log π(action), and return the sum of the entropies.

        log π = log p[action];   entropy = −Σₖ pₖ log pₖ

    For the backward pass, this fills `probs` with p and normalizes `logits` in place to log p.
    """
    entropy = 0.0
    for i in range(len(indices)):
        maximum = logits[0, i]  # Subtracting it keeps `exp` from overflowing.
        for k in range(len(logits)):
            if logits[k, i] > maximum:
                maximum = logits[k, i]
        total = float32(0)
        for k in range(len(logits)):
            logits[k, i] -= maximum
            probs[k, i] = math.exp(logits[k, i])
            total += probs[k, i]
        log_total = math.log(total)
        for k in range(len(logits)):
            logits[k, i] -= log_total
            probs[k, i] /= total
            entropy -= probs[k, i] * logits[k, i]
        log_probs[i] = logits[int(actions[indices[i], 0]), i]
    return entropy


@jit_internal
def compute_logits_gradient(
    actions: Array,
    indices: Array,
    logits: Array,
    probs: Array,
    d_log_probs: Array,
    d_entropy: float,
    d_logits: Array,
) -> None:
    """Fill `d_logits`, given the normalized `logits` and the `probs` of the forward pass.

    ∂log π/∂zₖ = [k = action] − pₖ;   ∂entropy/∂zₖ = −pₖ (log pₖ + entropy)
    """
    for i in range(len(indices)):
        entropy = float32(0)
        for k in range(len(logits)):
            entropy -= probs[k, i] * logits[k, i]
        for k in range(len(logits)):
            is_action = float32(k == actions[indices[i], 0])
            d_logits[k, i] = d_log_probs[i] * (is_action - probs[k, i])
            d_logits[k, i] -= float32(d_entropy) * probs[k, i] * (logits[k, i] + entropy)
