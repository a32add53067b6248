import numpy as np

from mountaincar_ppo.inhouse.network import TANH, apply_activation
from mountaincar_ppo.numerics.jit import jit_cached


def test_tanh_has_float32_accuracy_and_propagates_nan():
    inputs = np.concatenate([np.linspace(-12, 12, 200_001), np.logspace(-20, 30, 999), [np.nan]])
    inputs = inputs.astype(np.float32)
    outputs = inputs.copy()
    jit_cached(apply_activation)(outputs, TANH)
    np.testing.assert_allclose(outputs, np.tanh(inputs.astype(float)), rtol=5e-7)
