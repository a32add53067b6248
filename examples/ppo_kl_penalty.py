"""PPO with a KL penalty instead of clipping (Schulman et al., 2017, section 4).

python train.py --algo ppo examples.ppo_kl_penalty.KlPenaltyPPO --seed 0-9
"""

from typing import Any

import torch
from gymnasium.spaces import Discrete
from stable_baselines3 import PPO


class KlPenaltyPPO(PPO):
    """Maximizes ratio × advantage − `kl_coef` × KL(old ‖ new).

    :param kl_coef: The weight of the penalty. Set it with `--hyperparams kl_coef:3`.
    """

    def __init__(self, *args: Any, kl_coef: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kl_coef = kl_coef

    def train(self) -> None:
        """Update the policy on the current rollout."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        for _ in range(self.n_epochs):
            for batch in self.rollout_buffer.get(self.batch_size):
                actions = batch.actions
                if isinstance(self.action_space, Discrete):
                    actions = actions.long().flatten()
                values, log_prob, entropy = self.policy.evaluate_actions(
                    batch.observations, actions
                )
                assert entropy is not None
                advantages = batch.advantages
                if self.normalize_advantage and len(advantages) > 1:
                    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

                log_ratio = log_prob - batch.old_log_prob
                ratio = log_ratio.exp()
                kl = (ratio - 1 - log_ratio).mean()  # an unbiased, non-negative estimate
                policy_loss = -(ratio * advantages).mean() + self.kl_coef * kl
                value_loss = torch.nn.functional.mse_loss(values.flatten(), batch.returns)
                loss = policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy.mean()

                self.policy.optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
                self.policy.optimizer.step()
        self._n_updates += self.n_epochs
        self.logger.record("train/approx_kl", kl.item())
        self.logger.record("train/value_loss", value_loss.item())
