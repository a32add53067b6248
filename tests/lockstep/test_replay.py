import numpy as np
import pytest

from mountaincar_ppo.lockstep.replay import create_interpreted_update
from tests.helpers import create_config, create_trainer


def run_update(ppo):
    rollout = ppo.collect_rollouts(lambda *_: None)
    return ppo.train(ppo.compute_returns_and_advantage(rollout))


@pytest.mark.parametrize("target_kl", [None, 1e-6])
def test_interpreted_update_matches_compiled_update(target_kl):
    config = create_config(
        n_steps=100, batch_size=32, n_epochs=2, net_arch=[16], target_kl=target_kl
    )
    compiled = create_trainer(config).ppo
    interpreted = create_trainer(config).ppo
    interpreted.run_epochs = create_interpreted_update()
    assert run_update(compiled) == pytest.approx(run_update(interpreted), rel=1e-3, abs=1e-6)
    assert (compiled.optimizer.step_count == 8) == (target_kl is None)
    np.testing.assert_allclose(compiled.policy.parameters, interpreted.policy.parameters, atol=1e-5)
