"""Group, summarize and diagnose the runs of users' PPO scripts.

A script saves no policy to evaluate, so all results use its final training episodes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.config.run_config import EVALUATION_EPISODES
from mountaincar_ppo.envs.baselines import get_builtin_baseline
from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.envs.policy_evaluation import Episode, EvaluationResult
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.reports.diagnostics import format_short_limit_message, format_success_count
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.html_report import Table
from mountaincar_ppo.reports.statistics import MIN_SEEDS_FOR_INTERVAL, estimate_mean
from mountaincar_ppo.reports.success_criteria import is_better_on_unpaired_episodes
from mountaincar_ppo.runs.script_runs import ScriptRun
from mountaincar_ppo.runs.tensorboard import get_first_event_filename

FINAL_WINDOW_FRACTION = 0.2  # of the training steps
LEARNED_SUCCESS_RATE = 0.5  # Training episodes are stochastic, so fewer succeed.
MIN_EPISODES = 5

NORMALIZATION_ADVICE = (
    "Normalize the observations and rewards with running statistics, as Gymnasium's"
    " `NormalizeObservation` and `NormalizeReward` do."
)
EXPLORATION_ADVICE = "Resample the exploration noise only every 32 steps, as gSDE does."
# A script's run does not record its action space.
CONDITIONAL_EXPLORATION_ADVICE = (
    "If the actions are continuous, resample their noise only every 32 steps, as gSDE does."
)


@dataclass(frozen=True, eq=False)
class ScriptGroup:
    """One version of a script, with one set of arguments: the newest run of each seed."""

    runs: tuple[ScriptRun, ...]

    @cached_property
    def curves(self) -> list[tuple[Array, Array]]:
        episode_logs = [run.read_episodes() for run in self.runs]
        return [(episodes["step"], episodes["shaped_return"]) for episodes in episode_logs]

    @property
    def timesteps(self) -> int:
        return min(run.config.timesteps or 0 for run in self.runs)

    @property
    def time_limit(self) -> int | None:
        return self.runs[0].config.script_time_limit


def group_scripts(runs: Iterable[ScriptRun]) -> dict[Task, dict[str, ScriptGroup]]:
    """Group finished runs by task and label. Versions of one file are numbered, oldest first."""
    runs_by_key: defaultdict[tuple[Task, str, str], dict[int, ScriptRun]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: get_first_event_filename(run.path)):
        if run.status == "finished":
            config = run.config
            runs_by_key[config.task, config.variant, config.checksum][config.seed] = run
    n_versions = Counter((task, name) for task, name, _ in runs_by_key)
    version: Counter[tuple[Task, str]] = Counter()
    groups: defaultdict[Task, dict[str, ScriptGroup]] = defaultdict(dict)
    for (task, name, _), runs_by_seed in runs_by_key.items():
        version[task, name] += 1
        label = f"{name}, version {version[task, name]}" if n_versions[task, name] > 1 else name
        groups[task][label] = ScriptGroup(tuple(runs_by_seed.values()))
    return dict(groups)


class FinalWindowSummary(NamedTuple):
    """One group's training episodes in the final window."""

    trainer: str
    step_penalty: float
    time_limit: int | None
    after_step: int
    until_step: int
    episodes: int
    mean_returns: list[float]  # per seed with an episode in the window
    label: str  # replaces `trainer` in tables

    def to_dict(self) -> dict[str, object]:
        """Return the entry for `compare.py script --json`, whose keys are the field names."""
        return {key: value for key, value in self._asdict().items() if key != "label"}


def summarize_final_window(
    task: Task, groups: Mapping[str, SeedGroup | ScriptGroup]
) -> list[FinalWindowSummary]:
    """Summarize each group over the same window: the final steps of the shortest run."""
    end = min(group.timesteps for group in groups.values())
    start = round((1 - FINAL_WINDOW_FRACTION) * end)
    summaries = []
    for label, group in groups.items():
        trainer = group.name if isinstance(group, SeedGroup) else label
        window = [returns[(start < steps) & (steps <= end)] for steps, returns in group.curves]
        means = [float(returns.mean()) for returns in window if len(returns)]
        n_episodes = sum(map(len, window))
        summaries.append(
            FinalWindowSummary(
                trainer, task.step_penalty, group.time_limit, start, end, n_episodes, means, label
            )
        )
    return summaries


def create_final_window_table(env: str, summaries: Sequence[FinalWindowSummary]) -> Table:
    """Create the table of final-window returns on `env`."""
    rows = [
        [
            summary.label,
            f"{len(summary.mean_returns)}",
            f"{summary.time_limit or 'none'}",
            f"{summary.episodes:,}",
            f"{estimate_mean(summary.mean_returns):.2f}" if summary.mean_returns else "",
        ]
        for summary in summaries
    ]
    conclusion = ""
    if len({summary.time_limit for summary in summaries}) > 1:
        conclusion = "The time limits differ, so the tasks are not identical."
    notes = ["A script saves no final policy, so every row shows training episodes."]
    if penalty := summaries[0].step_penalty:
        notes.append(f"Each return includes the preset's penalty of {penalty:g} per step.")
    if any(len(summary.mean_returns) >= MIN_SEEDS_FOR_INTERVAL for summary in summaries):
        notes.append("Brackets show a 95% confidence interval over seeds.")
    window = f"steps {summaries[0].after_step:,} to {summaries[0].until_step:,}"
    return Table(
        f"Final training episodes: {env}, {window}",
        ["Trainer", "Seeds", "Time limit", "Episodes", "Training return"],
        rows,
        " ".join(notes),
        conclusion=conclusion,
    )


def diagnose_script(
    runs: Sequence[ScriptRun], normalizes_observations: bool, preset_timesteps: int
) -> tuple[bool | None, str]:
    """Determine whether the majority of `runs` learned the task.

    :param runs: The script's finished runs, one per seed.
    :param normalizes_observations: Whether the script normalizes its observations.
    :param preset_timesteps: The preset's training budget.
    :return: The outcome, or None if it is undetermined, and a message for the user.
    """
    config = runs[0].config
    outcomes = [_has_learned(run) for run in runs]
    if None in outcomes:
        return None, f"The episodes do not show whether the script learned {config.env}."
    n_learned = outcomes.count(True)
    seed_summary = f" ({n_learned} of {len(runs)} seeds learned)" if len(runs) > 1 else ""
    if n_learned > len(runs) / 2:
        evidence = (
            "mostly reach the goal" if _has_success_signal(runs[0]) else "are better than random"
        )
        return (
            True,
            f"The script learned {config.env}{seed_summary}: its final episodes {evidence}.",
        )
    advice = _format_advice(runs[outcomes.index(False)], normalizes_observations, preset_timesteps)
    return False, f"The script did not learn {config.env}{seed_summary}. {advice}"


def _has_success_signal(run: ScriptRun) -> bool:
    return not np.isnan(run.read_episodes()["success"]).all()


def _has_learned(run: ScriptRun) -> bool | None:
    episodes = run.read_episodes()
    n_episodes = len(episodes["step"])
    if n_episodes < MIN_EPISODES:
        return None
    is_final = episodes["step"] > (1 - FINAL_WINDOW_FRACTION) * episodes["step"][-1]
    is_final[-MIN_EPISODES:] = True
    if _has_success_signal(run):
        return bool(np.nan_to_num(episodes["success"][is_final]).mean() >= LEARNED_SUCCESS_RATE)

    script_task = run.config.task._replace(max_episode_steps=run.config.script_time_limit)
    random_result = get_builtin_baseline(script_task, EVALUATION_EPISODES).random
    if random_result is None:
        return None
    columns = [episodes[name][is_final] for name in ("shaped_return", "raw_return", "length")]
    final_episodes = [
        Episode(shaped, raw, length, None) for shaped, raw, length in zip(*columns, strict=True)
    ]
    return is_better_on_unpaired_episodes(
        EvaluationResult.from_episodes(final_episodes), random_result
    )


def _format_advice(run: ScriptRun, normalizes_observations: bool, preset_timesteps: int) -> str:
    config = run.config
    metadata = get_task_metadata(config.task)
    if (
        metadata
        and config.script_time_limit
        and config.script_time_limit < metadata.min_steps_to_goal
    ):
        min_steps = metadata.min_steps_to_goal
        return f"{format_short_limit_message(min_steps)} Raise the time limit to {2 * min_steps}."
    successes = run.read_episodes()["success"]
    sentences = ["Its final episodes are no better than a random policy's."]
    if _has_success_signal(run):
        sentences = [format_success_count(successes)]
    if not normalizes_observations:
        sentences.append(NORMALIZATION_ADVICE)
    elif _has_success_signal(run) and not np.nansum(successes):
        sentences.append(EXPLORATION_ADVICE if metadata else CONDITIONAL_EXPLORATION_ADVICE)
    steps = config.timesteps or 0
    if steps < preset_timesteps / 2:
        sentences.append(f"It trained for {steps:,} steps; the preset uses {preset_timesteps:,}.")
    elif len(sentences) == 1:
        sentences.append(f"Try {3 * steps:,} steps, in the script and with -n.")
    return " ".join(sentences)
