"""A callback that reproduces a bug in the article's listing, to measure its effect."""

from stable_baselines3.common.callbacks import BaseCallback


class ClipStoredActionsCallback(BaseCallback):
    """Clip a rollout's actions to the bounds, but keep the log-probabilities of the unclipped ones.

    The probability ratio then differs from 1 before the policy has changed at all.
    """

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        buffer = self.locals["rollout_buffer"]
        if self.model.policy.squash_output:  # The buffer holds actions scaled to [−1, 1].
            low, high = -1, 1
        else:
            low, high = buffer.action_space.low, buffer.action_space.high
        buffer.actions.clip(low, high, out=buffer.actions)
