"""Statistics of the training episodes of a run."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from mountaincar_ppo.envs.policy_evaluation import Episode, compute_success_rate

WINDOW_SIZE = 100  # SB3's `stats_window_size`


class EpisodeStatistics(NamedTuple):
    """The values that are logged after an update. A return is NaN before the first episode."""

    rollout_scalars: dict[str, float | None]
    last10_return: float
    best_return: float


class EpisodeHistory:
    """The latest episodes, with the count and the best return of all episodes.

    :param recent: The latest episodes before a resume.
    :param count: The number of episodes before a resume.
    :param best_return: Their highest return.
    """

    def __init__(
        self, recent: Iterable[Episode] = (), count: int = 0, best_return: float = -math.inf
    ) -> None:
        self.recent = deque(recent, maxlen=WINDOW_SIZE)
        self.count = count
        self.best_return = best_return
        self._statistics: EpisodeStatistics | None = None

    def add_episode(self, episode: Episode) -> None:
        self.recent.append(episode)
        self.count += 1
        self.best_return = max(self.best_return, episode.shaped_return)
        self._statistics = None

    def get_statistics(self) -> EpisodeStatistics:
        """Return the statistics. They are cached, because a short rollout may end no episode."""
        if self._statistics is None:
            self._statistics = self._compute_statistics()
        return self._statistics

    def _compute_statistics(self) -> EpisodeStatistics:
        if not self.recent:
            return EpisodeStatistics({}, math.nan, math.nan)
        returns, _, lengths, successes, _ = zip(*self.recent, strict=True)
        scalars = {
            "rollout/ep_rew_mean": fmean(returns),
            "rollout/ep_len_mean": fmean(lengths),
            "rollout/success_rate": compute_success_rate(successes),
        }
        return EpisodeStatistics(scalars, fmean(returns[-10:]), self.best_return)
