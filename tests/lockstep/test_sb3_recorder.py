import numpy as np
import torch
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from mountaincar_ppo.lockstep.sb3_recorder import perturb_boundary_samples
from tests.helpers import create_config, create_trainer


def test_only_boundary_samples_are_perturbed():
    settings = {"activation_fn": "relu", "clip_range_vf": 0.5, "net_arch": [4], "normalize": False}
    model = create_trainer(create_config("ppo", **settings)).algorithm
    observations = torch.tensor([[1.0, 2.0], [3, 1], [2, 2], [1, 1]])
    actions = torch.zeros(4, 1)
    # Put sample 0 on ReLU's zero, sample 1 on the ratio clip and sample 2 on the value clip.
    first_layer = model.policy.mlp_extractor.policy_net[0]
    with torch.no_grad():
        first_layer.bias[0] = 1e-6 - first_layer.weight[0] @ observations[0]
        values, log_probs, _ = model.policy.evaluate_actions(observations, actions)
    log_probs[1] -= np.log(1.2)
    values[2] -= 0.5
    samples = RolloutBufferSamples(observations, actions, values[:, 0], log_probs, None, None)

    _, perturbations = perturb_boundary_samples(model, samples)
    perturbed_rows = [np.unique(offsets.nonzero()[0]).tolist() for offsets in perturbations]
    assert perturbed_rows == [[0], [1], [2]]

    model.target_kl = (0.2 - np.log(1.2)) / 4 / 1.5  # puts the minibatch on the KL threshold
    _, perturbations = perturb_boundary_samples(model, samples)
    assert perturbations.log_probs.all()
