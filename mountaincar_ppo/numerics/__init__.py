"""Array utilities, BLAS bindings and Numba decorators, independent of reinforcement learning."""
