"""A multi-layer perceptron with its activation functions, forward pass and backpropagation.

Activations have shape (units + 1, samples), and the last row is all ones. A layer's bias is then
the last row of its weights, so each pass is one matrix product and one loop. All weights are views
of one flat vector, so gradient clipping and Adam are also one loop each.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from mountaincar_ppo.numerics.arrays import Array, allocate_aligned
from mountaincar_ppo.numerics.blas import matmul, view_as_matrix
from mountaincar_ppo.numerics.jit import jit_internal

LINEAR, TANH, RELU = range(3)
LAYER_FIELDS = ("n_in", "n_out", "activation_fn", "weight_offset", "input_offset", "output_offset")


class Network(NamedTuple):
    """An MLP's layers and flat buffers. Each layer holds its offsets into those buffers."""

    layers: Any  # record array with `LAYER_FIELDS`
    parameters: Array
    gradient: Array  # ∂loss/∂parameters
    activations: Array  # the input of each layer, followed by the network's output
    d_activations: Array  # ∂loss/∂activations


def count_parameters(layer_sizes: Sequence[int]) -> int:
    """Count the weights and biases of an MLP with these `layer_sizes`."""
    return sum((n_in + 1) * n_out for n_in, n_out in pairwise(layer_sizes))


def create_network(
    layer_sizes: Sequence[int],
    activation_fns: Sequence[int],
    parameters: Array,
    gradient: Array,
    max_samples: int,
) -> Network:
    """Create an MLP on existing parameter and gradient vectors.

    :param layer_sizes: Input size, followed by the output size of each layer.
    :param activation_fns: `LINEAR`, `TANH` or `RELU` for each layer.
    :param parameters: Vector of length `count_parameters(layer_sizes)`.
    :param gradient: Vector of the same length, into which `backward` accumulates.
    :param max_samples: Maximum number of samples in one call of `forward`.
    :return: The network, with its activation buffers allocated.
    """
    layers = []
    weight_offset = input_offset = 0
    for (n_in, n_out), activation_fn in zip(pairwise(layer_sizes), activation_fns, strict=True):
        output_offset = input_offset + (n_in + 1) * max_samples
        layers.append((n_in, n_out, activation_fn, weight_offset, input_offset, output_offset))
        weight_offset += (n_in + 1) * n_out
        input_offset = output_offset
    buffer_size = input_offset + (layer_sizes[-1] + 1) * max_samples
    return Network(
        layers=np.rec.array(layers, dtype=[(name, np.int64) for name in LAYER_FIELDS]),
        parameters=parameters,
        gradient=gradient,
        activations=allocate_aligned(buffer_size),
        d_activations=allocate_aligned(buffer_size),
    )


@jit_internal
def forward(network: Network, observations: Array, indices: Array) -> tuple[Array, Array]:
    """Compute  y = f(Wᵀ x)  for each layer.

    :param network: Network whose `activations` are overwritten.
    :param observations: Shape (n_rows, observation_dim).
    :param indices: The `n_samples` rows of `observations` to evaluate.
    :return: The last hidden layer's activations and the output, each of shape (units, n_samples).
        Both are views, valid until the next call.
    """
    n_samples = len(indices)
    activations = network.activations
    x = y = view_as_matrix(activations, 0, observations.shape[1], n_samples)
    for j in range(len(x)):
        for i in range(n_samples):
            x[j, i] = observations[indices[i], j]
    for layer in network.layers:
        n_in, n_out = layer.n_in, layer.n_out
        x_and_ones = view_as_matrix(activations, layer.input_offset, n_in + 1, n_samples)
        for i in range(n_samples):
            x_and_ones[n_in, i] = float32(1)
        x = y
        y = view_as_matrix(activations, layer.output_offset, n_out, n_samples)
        weights = view_as_matrix(network.parameters, layer.weight_offset, n_in + 1, n_out)
        matmul(weights.T, x_and_ones, y, accumulate=False)
        apply_activation(activations[layer.output_offset :][: y.size], layer.activation_fn)
    return x, y


@jit_internal
def backward(network: Network, n_samples: int) -> None:
    """Backpropagate the output's gradient, and add ∂loss/∂W to `network.gradient`.

        δ = ∂loss/∂y × f′;   ∂loss/∂W = x δᵀ;   ∂loss/∂x = W δ

    :param network: Network after `forward`, with ∂loss/∂output stored in `d_activations`.
    :param n_samples: Number of samples in that forward pass.
    """
    activations, d_activations = network.activations, network.d_activations
    for layer_index in range(len(network.layers) - 1, -1, -1):
        layer = network.layers[layer_index]
        n_in, n_out = layer.n_in, layer.n_out
        x_and_ones = view_as_matrix(activations, layer.input_offset, n_in + 1, n_samples)
        delta = view_as_matrix(d_activations, layer.output_offset, n_out, n_samples)
        outputs = slice(layer.output_offset, layer.output_offset + delta.size)
        apply_activation_derivative(
            d_activations[outputs], activations[outputs], layer.activation_fn
        )
        d_weights = view_as_matrix(network.gradient, layer.weight_offset, n_in + 1, n_out)
        matmul(x_and_ones, delta.T, d_weights, accumulate=True)
        if layer_index > 0:
            weights = view_as_matrix(network.parameters, layer.weight_offset, n_in, n_out)
            d_x = view_as_matrix(d_activations, layer.input_offset, n_in, n_samples)
            matmul(weights, delta, d_x, accumulate=False)


@jit_internal
def apply_activation(y: Array, activation_fn: int) -> None:
    """Apply the activation function f to the 1-D array `y` in place."""
    if activation_fn == TANH:
        for i in range(len(y)):
            y[i] = tanh(y[i])
    elif activation_fn == RELU:
        for i in range(len(y)):
            y[i] = float32(0) if y[i] < 0 else y[i]


@jit_internal
def apply_activation_derivative(d_y: Array, y: Array, activation_fn: int) -> None:
    """Multiply `d_y` in place by f′, computed from the activation function's output `y`.

    tanh′ = 1 − y²;   ReLU′ = 1 where y > 0, else 0
    """
    if activation_fn == TANH:
        for i in range(len(y)):
            d_y[i] *= float32(1) - y[i] * y[i]
    elif activation_fn == RELU:
        for i in range(len(y)):
            d_y[i] = d_y[i] if y[i] > 0 else float32(0)


@jit_internal
def tanh(x: float32) -> float32:
    """Approximate tanh as  x P(x²) / Q(x²),  a minimax fit on |x| ≤ 8 with float32 accuracy.

    Unlike the C library's scalar tanh, this compiles to SIMD instructions.
    """
    x = max(min(x, float32(8)), float32(-8))
    x2 = x * x
    p = float32(2.193900409e-5) + x2 * float32(1.529227725e-8)
    p = float32(1) + x2 * (float32(1.344678958e-1) + x2 * (float32(3.574306398e-3) + x2 * p))
    q = float32(3.415707041e-4) + x2 * float32(8.547623205e-7)
    q = float32(1) + x2 * (float32(4.678011889e-1) + x2 * (float32(2.617477776e-2) + x2 * q))
    return x * p / q
