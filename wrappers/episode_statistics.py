"""Episode totals, reported in `info["totals"]` on an episode's last step.

`RawStatistics` goes inside the wrappers that change the reward, and `ShapedReturn` outside them.
Each also works alone. Neither writes `info["episode"]`, which SB3 and Gymnasium use.
"""

from typing import Any, override

from gymnasium.utils import RecordConstructorArgs

from wrappers.types import Env, ResetResult, StepResult, Wrapper

TOTALS = "totals"


class RawStatistics(Wrapper, RecordConstructorArgs):
    """Report the `raw_return`, `length` and `success` of each episode, before reward shaping.

    `success` is `info["is_success"]`, or None if that key is missing, since termination can also
    mean failure.

    :param env: Environment to wrap.
    :param terminates_at_goal: Whether termination means success. If so, the wrapper sets
        `info["is_success"]`, from which SB3 logs the success rate.
    """

    def __init__(self, env: Env, terminates_at_goal: bool = False) -> None:
        RecordConstructorArgs.__init__(self, terminates_at_goal=terminates_at_goal)
        super().__init__(env)
        self._terminates_at_goal = terminates_at_goal
        self._reset_totals()

    def _reset_totals(self) -> None:
        self._raw_return = 0.0
        self._n_steps = 0
        self._is_success = False if self._terminates_at_goal else None

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        self._reset_totals()
        return self.env.reset(seed=seed, options=options)

    @override
    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        self._raw_return += float(reward)
        self._n_steps += 1
        if not (terminated or truncated):
            return result
        if self._terminates_at_goal:
            info = {**info, "is_success": bool(terminated)}
        if info.get("is_success") is not None:
            self._is_success = bool(info["is_success"])
        info = _merge_totals(info, **self.raw_totals_so_far())
        return observation, reward, terminated, truncated, info

    def raw_totals_so_far(self) -> dict[str, Any]:
        """Return the `raw_return`, `length` and `success` of the episode in progress."""
        return {
            "raw_return": self._raw_return,
            "length": self._n_steps,
            "success": self._is_success,
        }


class ShapedReturn(Wrapper, RecordConstructorArgs):
    """Report `shaped_return`, the sum of the rewards after the inner wrappers have shaped them.

    :param env: Environment to wrap.
    """

    def __init__(self, env: Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._shaped_return = 0.0

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        self._shaped_return = 0.0
        return self.env.reset(seed=seed, options=options)

    @override
    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        self._shaped_return += float(reward)
        if not (terminated or truncated):
            return result
        info = _merge_totals(info, shaped_return=self._shaped_return)
        return observation, reward, terminated, truncated, info


def _merge_totals(info: dict[str, Any], **totals: Any) -> dict[str, Any]:
    """Return a copy of `info` with `totals` added, since an environment may reuse its dict."""
    inner_totals = info.get(TOTALS)
    if isinstance(inner_totals, dict):
        totals = inner_totals | totals
    return {**info, TOTALS: totals}
