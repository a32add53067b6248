"""SB3 policies with the article's output layers, action rescaling and a bounds loss.

Stored zip files pickle this module's path, both class names and their keyword arguments. Renaming
any of them makes those files unloadable.
"""

import math
from typing import Any

import torch
from gymnasium.spaces import Box
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy

from mountaincar_ppo.envs.spaces import unscale_action
from mountaincar_ppo.numerics.arrays import Array


class ArticlePolicy(ActorCriticPolicy):
    """An `ActorCriticPolicy` with the options that SB3 lacks.

    :param tanh_mean: Apply tanh to the Gaussian's mean. SB3's `squash_output` applies it to the
        sample instead.
    :param wide_heads: Initialize both output layers with gain √2 instead of SB3's 0.01 and 1.
    :param rescale_actions: Map the network's output from [−1, 1] to the action bounds. Unlike a
        `RescaleAction` wrapper, this is saved with the model.
    :param bounds_loss_coef: The coefficient of the loss Σ max(|μ| − 1, 0)².
    """

    def __init__(
        self,
        *args: Any,
        tanh_mean: bool = True,
        wide_heads: bool = True,
        rescale_actions: bool = False,
        bounds_loss_coef: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.tanh_mean = tanh_mean
        self.rescale_actions = rescale_actions
        self.bounds_loss_coef = bounds_loss_coef
        if wide_heads:
            for head in (self.action_net, self.value_net):
                self.init_weights(head, gain=math.sqrt(2))

    @property
    def squash_output(self) -> bool:
        """Whether SB3 passes each action through `unscale_action`."""
        return self.rescale_actions or self._squash_output

    def unscale_action(self, scaled_action: Array) -> Array:
        space: Any = self.action_space
        return unscale_action(scaled_action.clip(-1, 1), space.low, space.high)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("tanh_mean", "rescale_actions", "bounds_loss_coef")
        article_kwargs = {name: getattr(self, name) for name in names}
        return super()._get_constructor_parameters() | article_kwargs

    def _get_action_dist_from_latent(self, latent_pi: torch.Tensor) -> Distribution:
        if not isinstance(self.action_space, Box):
            return super()._get_action_dist_from_latent(latent_pi)
        mean = self.action_net(latent_pi)
        if self.tanh_mean:
            mean = torch.tanh(mean)
        if self.bounds_loss_coef and mean.requires_grad:
            self._add_bounds_loss_gradient(mean)
        noise_features = (latent_pi,) if self.use_sde else ()
        return self.action_dist.proba_distribution(mean, self.log_std, *noise_features)

    def _add_bounds_loss_gradient(self, mean: torch.Tensor) -> None:
        """Add the gradient of the bounds loss in the backward pass, as SB3's loss has no hook."""
        excess = mean.detach() - mean.detach().clamp(-1, 1)
        bounds_gradient = 2 * self.bounds_loss_coef * excess / len(mean)
        mean.register_hook(lambda gradient: gradient + bounds_gradient)


class RecurrentArticlePolicy(ArticlePolicy, RecurrentActorCriticPolicy):
    """An `ArticlePolicy` with an LSTM.

    RecurrentPPO's rollouts never call `unscale_action`, so this policy rescales each sampled action
    itself, and inverts the rescaling in `evaluate_actions`.
    """

    @property
    def squash_output(self) -> bool:
        return False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        actions, values, log_probs, states = super().forward(*args, **kwargs)
        return self._unscale_actions(actions), values, log_probs, states

    def evaluate_actions(self, obs: Any, actions: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.rescale_actions:
            center, half_range = self._get_center_and_half_range()
            actions = (actions - center) / half_range
        return super().evaluate_actions(obs, actions, *args, **kwargs)

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        actions, states = super()._predict(*args, **kwargs)
        return self._unscale_actions(actions), states

    def _unscale_actions(self, actions: torch.Tensor) -> torch.Tensor:
        if not self.rescale_actions:
            return actions
        center, half_range = self._get_center_and_half_range()
        return center + half_range * actions

    def _get_center_and_half_range(self) -> tuple[torch.Tensor, torch.Tensor]:
        space: Any = self.action_space
        low = torch.tensor(space.low, dtype=torch.float32)
        high = torch.tensor(space.high, dtype=torch.float32)
        half_range = (high - low) / 2
        # Avoid a division by zero where low == high. Such an action is clipped to the bound later.
        return (high + low) / 2, torch.where(half_range > 0, half_range, 1.0)
