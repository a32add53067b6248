import numpy as np
import pytest
import torch

from mountaincar_ppo.inhouse import adam
from mountaincar_ppo.numerics.jit import jit_cached

clip_grad_norm = jit_cached(adam.clip_grad_norm)
apply_adam_step = jit_cached(adam.apply_adam_step)


@pytest.mark.parametrize("eps", [1e-8, 1e-5])
def test_gradient_clipping_and_adam_match_pytorch(eps):
    rng = np.random.default_rng(0)
    parameters = rng.normal(size=50).astype(np.float32)
    optimizer = adam.Adam.create(len(parameters), eps)
    torch_parameters = torch.tensor(parameters, requires_grad=True)
    torch_optimizer = torch.optim.Adam([torch_parameters], 0.01, eps=eps)
    for scale in np.logspace(-7, 1, 30):
        gradient = rng.normal(0, scale, len(parameters)).astype(np.float32)
        torch_parameters.grad = torch.tensor(gradient)
        clip_grad_norm(gradient, 0.5)
        apply_adam_step(optimizer, parameters, gradient, 0.01)
        torch.nn.utils.clip_grad_norm_([torch_parameters], 0.5)
        torch_optimizer.step()
        np.testing.assert_allclose(parameters, torch_parameters.detach(), atol=1e-6)
