"""Proximal policy optimization (Schulman et al., 2017): the training loop."""

import math
from collections.abc import Sequence

import numpy as np

from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import get_spaces
from mountaincar_ppo.inhouse.actor_critic import create_actor_critic, evaluate_actions
from mountaincar_ppo.inhouse.adam import Adam
from mountaincar_ppo.inhouse.gae import compute_gae
from mountaincar_ppo.inhouse.losses import Batch
from mountaincar_ppo.inhouse.metrics import summarize_update
from mountaincar_ppo.inhouse.rollout import EpisodeCallback, Rollout, RolloutCollector
from mountaincar_ppo.inhouse.update import METRIC_NAMES, Hyperparameters, run_epochs
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.runs.protocols import TrainingCallback
from wrappers import EpisodeReplay


class PPO:
    """PPO with the clipped surrogate objective, for continuous or discrete actions.

    :param envs: The `settings.n_envs` training environments.
    :param settings: Hyperparameters.
    :param seed: Seed for the weights, the exploration noise, the minibatches and the environments.
    """

    run_epochs = staticmethod(run_epochs)  # an attribute, so that lockstep can instrument it

    def __init__(self, envs: Sequence[EpisodeReplay], settings: Settings, seed: int) -> None:
        self.settings = settings
        # Gymnasium seeds its generator with `seed` itself. A child sequence is independent of it.
        self.rng = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
        self.policy = create_actor_critic(get_spaces(envs[0]), settings, self.rng)
        self.collector = RolloutCollector(envs, self.policy, settings, seed)
        self.optimizer = Adam.create(len(self.policy.parameters), settings.adam_eps)

    def learn(self, callback: TrainingCallback) -> None:
        """Alternate rollouts and updates until `settings.n_timesteps` is reached.

        :param callback: Receives each finished episode, each rollout and each update's metrics.
        """
        while self.collector.num_timesteps < self.settings.n_timesteps:
            rollout = self.collect_rollouts(callback.on_episode_end)
            batch = self.compute_returns_and_advantage(rollout)
            callback.on_rollout_collected(batch.actions, batch.advantages)
            metrics = self.train(batch)
            callback.on_update_end(self.collector.num_timesteps, metrics)

    def collect_rollouts(self, on_episode_end: EpisodeCallback) -> Rollout:
        """Sample the exploration noise, and run the policy for `n_steps` in each environment.

        :param on_episode_end: Called with the timestep and the totals of each finished episode.
        :return: The collected transitions, valid until the next call.
        """
        return self.collector.collect_rollout(self._sample_noise(), on_episode_end)

    def compute_returns_and_advantage(self, rollout: Rollout) -> Batch:
        """Compute the values, log-probabilities, advantages and returns of a rollout.

        The weights are constant during a rollout, so all steps are evaluated in one batch.

        :param rollout: Transitions collected with the current weights.
        :return: The training data.
        """
        settings = self.settings
        observations = _flatten_rows(rollout.observations)
        actions = _flatten_rows(rollout.actions)
        all_observations = np.concatenate([observations, rollout.terminal_observations])
        all_values, log_probs = evaluate_actions(self.policy, all_observations, actions)
        values = all_values[: len(observations)]
        terminal_values = np.zeros(rollout.rewards.shape, np.float32)
        terminal_values[rollout.truncated] = all_values[len(observations) :]
        advantages = compute_gae(
            rollout.rewards,
            values.reshape(-1, settings.n_envs),
            rollout.dones,
            terminal_values,
            settings.gamma,
            settings.gae_lambda,
        ).ravel()
        if settings.store_clipped_actions:  # reproduces a bug in the article's listing
            actions = actions.clip(*self.collector.action_bounds)
        # Drop the observations after the last step: they have no action, and only bootstrap GAE.
        observations = observations[: len(actions)]
        values = values[: len(actions)]
        returns = advantages + values
        return Batch(observations, actions, log_probs, advantages, returns, values)

    def train(self, batch: Batch) -> dict[str, float]:
        """Update the policy with `n_epochs` passes over the batch.

        :param batch: The training data.
        :return: SB3's `train/*` metrics.
        """
        hyperparameters = self._get_hyperparameters()
        n_samples = len(batch.returns)
        permutations = self.sample_permutations(n_samples)
        minibatches_per_epoch = math.ceil(n_samples / hyperparameters.batch_size)
        metrics = np.zeros((len(permutations), minibatches_per_epoch, len(METRIC_NAMES)))
        n_minibatches = self.run_epochs(
            self.policy, self.optimizer, batch, permutations, hyperparameters, metrics
        )
        return summarize_update(self.policy, batch, hyperparameters, metrics, n_minibatches)

    def sample_permutations(self, n_samples: int) -> Array:
        """Sample the order of the batch's rows in each epoch.

        :param n_samples: Number of rows. They are not shuffled if they fit in one minibatch.
        :return: Row indices of shape (n_epochs, n_samples).
        """
        permutations = np.arange(n_samples)[None].repeat(self.settings.n_epochs, axis=0)
        if n_samples > self.settings.batch_size:
            self.rng.permuted(permutations, axis=1, out=permutations)
        return permutations

    def _sample_noise(self) -> Array:
        """Sample one rollout's noise, of shape (n_noise_samples, n_envs, n_features, n_outputs)."""
        settings = self.settings
        log_std = self.policy.log_std
        if self.policy.is_discrete:
            size = (settings.n_steps, settings.n_envs, 1, log_std.shape[1])
            return self.rng.gumbel(size=size).astype(np.float32)
        n_noise_samples = math.ceil(settings.n_steps / settings.noise_period)
        shape: tuple[int, ...] = (n_noise_samples, settings.n_envs, *log_std.shape)
        return self.rng.standard_normal(shape, np.float32) * np.exp(log_std)

    def _get_hyperparameters(self) -> Hyperparameters:
        """Evaluate the schedules at the current timestep."""
        settings = self.settings
        progress = self.collector.num_timesteps / settings.n_timesteps
        clip_range_vf = (
            settings.clip_range_vf.get_value(progress) if settings.clip_range_vf else math.inf
        )
        return Hyperparameters(
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate.get_value(progress),
            clip_range=settings.clip_range.get_value(progress),
            clip_range_vf=clip_range_vf,
            ent_coef=settings.ent_coef,
            vf_coef=settings.vf_coef,
            max_grad_norm=settings.max_grad_norm,
            max_kl=1.5 * (settings.target_kl or math.inf),  # SB3's early-stopping factor
            normalize_advantage=settings.normalize_advantage,
            bounds_loss_coef=settings.bounds_loss_coef,
        )


def _flatten_rows(array: Array) -> Array:
    """Merge the leading axes, e.g. (n_steps, n_envs, dim) into (n_steps × n_envs, dim)."""
    return array.reshape(-1, array.shape[-1])
