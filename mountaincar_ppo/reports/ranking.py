"""Rank the groups of one task by return, for train.py's summary and for reports."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import dropwhile
from statistics import fmean

from mountaincar_ppo.config.algorithms import PPO_ALGORITHMS
from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.html_report import Table, format_number
from mountaincar_ppo.reports.statistics import (
    MIN_SEEDS_FOR_EQUIVALENCE,
    MIN_SEEDS_FOR_INTERVAL,
    Estimate,
    estimate_mean,
    is_significantly_higher,
)
from mountaincar_ppo.reports.success_criteria import count_true, has_learned
from mountaincar_ppo.reports.variant_names import remove_overrides, shorten_variants
from mountaincar_ppo.runs.run import Run

ALPHA = 0.05  # Family-wise significance level of the comparisons with the best group.
TRAIN_COMMANDS = {"train.py": ["python", "train.py"], "mountaincar-train": ["mountaincar-train"]}


class Ranking:
    """Groups that were evaluated on the same episodes, sorted by descending mean return.

    :param task: The evaluation task.
    :param groups: The groups to rank.
    """

    def __init__(self, task: Task, groups: Sequence[SeedGroup]) -> None:
        self.task = task
        self.groups = list(groups)
        returns = [value for group in groups for value in group.returns]
        if any(group.failed for group in groups) and self.random_result:
            returns.append(self.random_result.shaped_return)
        # A failed seed has no policy to evaluate, and omitting it would bias its group upward.
        self.failure_return = min(returns, default=math.nan)
        self.groups.sort(key=self._get_sort_key)

    def _get_sort_key(self, group: SeedGroup) -> tuple[bool, float, int, str]:
        return not group.runs, -fmean(self.get_returns(group)), len(group.failed), group.name

    @cached_property
    def random_result(self) -> EvaluationResult | None:
        """The random policy's result on the task, if it is known."""
        runs = [group.first_run for group in self.groups]
        return max(runs, key=lambda run: run.finished).baseline.random

    def get_returns(self, group: SeedGroup) -> list[float]:
        """Return each seed's return, with `failure_return` for the failed seeds."""
        return group.returns + [self.failure_return] * len(group.failed)

    def estimate_return(self, group: SeedGroup) -> Estimate:
        """Estimate the mean return over seeds, with a 95% confidence interval."""
        return estimate_mean(self.get_returns(group))

    @cached_property
    def shared_overrides(self) -> list[str]:
        """The overrides common to all variants. The title shows them, and the labels omit them."""
        overrides_by_variant = {group.variant: group.config.overrides for group in self.groups}
        first, *others = overrides_by_variant.values()
        if not others:
            return []
        return [override for override in first if all(override in other for other in others)]

    @cached_property
    def shared_algo(self) -> str | None:
        """The label of the algorithm, if there are several groups and all use it."""
        algos = {group.algo_label for group in self.groups}
        return algos.pop() if len(algos) == 1 and len(self.groups) > 1 else None

    @cached_property
    def shared_budget(self) -> str | None:
        """The formatted number of training steps, or None if it differs between runs."""
        budgets = {format_timesteps([run]) for group in self.groups for run in group.runs}
        return budgets.pop() if len(budgets) == 1 else None

    @cached_property
    def variant_labels(self) -> dict[str, str]:
        """Each variant's name without the `shared_overrides`, shortened if it is long."""
        return shorten_variants((group.variant for group in self.groups), self.shared_overrides)

    @property
    def full_names(self) -> dict[str, str]:
        """The full name of each shortened variant, by its label."""
        return {
            label: variant
            for variant, label in self.variant_labels.items()
            if label not in (variant, remove_overrides(variant, self.shared_overrides))
        }

    def get_label(self, group: SeedGroup) -> str:
        """Return the label of `group`, without the parts that the title shows."""
        variant = self.variant_labels[group.variant]
        return variant if self.shared_algo else f"{group.algo_label}, {variant}"

    @property
    def task_description(self) -> str:
        parts = [self.task.describe()]
        if env_version := self.groups[0].env_version:
            parts.append(f"environment {env_version}")
        return "; ".join(parts)

    @property
    def title(self) -> str:
        parts = [self.task_description]
        if self.shared_algo:
            parts.append(self.shared_algo)
        if self.shared_overrides:
            parts.append(f"all with {' '.join(self.shared_overrides)}")
        return "; ".join(parts)

    @property
    def n_eval_episodes(self) -> int:
        """The number of evaluation episodes, which is the same for all runs."""
        return self.groups[0].first_run.n_eval_episodes

    @property
    def max_seeds(self) -> int:
        return max(group.n_seeds for group in self.groups)

    def create_table(self) -> Table:
        """Create a table with one row per group, omitting the columns that do not apply."""
        keywords = dict.fromkeys(key for group in self.groups for key in group.info)
        columns = ["Learned", "Return", "Worst", "Best", "Raw return", "Episode length", "Steps"]
        rows = []
        for rank, group in enumerate(self.groups, start=1):
            cells = self._format_cells(group)
            row = [str(rank), self.get_label(group)]
            row += [cells.get(column, "") for column in columns]
            row += [format_number(group.info[key]) if key in group.info else "" for key in keywords]
            rows.append(row)
        table = Table(
            self.title,
            ["#", "Variant", *columns, *keywords],
            rows,
            self._format_note(),
            text_columns=2,
            conclusion=self._format_conclusion(),
            full_names=self.full_names,
        )
        return table.drop_empty_columns()

    def _format_cells(self, group: SeedGroup) -> dict[str, str]:
        n_learned = count_true(map(has_learned, group.runs))
        cells = {"Learned": f"{'?' if n_learned is None else n_learned}/{group.n_seeds}"}
        if group.failed:
            cells["Learned"] += f", {len(group.failed)} failed"
        if not group.runs:
            return cells
        results = [run.summary.score for run in group.runs]
        cells["Return"] = f"{self.estimate_return(group):.2f}"
        if group.n_seeds > 1:
            cells["Worst"] = "failed" if group.failed else f"{min(group.returns):.2f}"
            cells["Best"] = f"{max(group.returns):.2f}"
        if self.task.step_penalty:
            cells["Raw return"] = f"{fmean(result.raw_return for result in results):.2f}"
        cells["Episode length"] = f"{fmean(result.length for result in results):.0f}"
        if not self.shared_budget:
            cells["Steps"] = format_timesteps(group.runs)
        return cells

    def _format_note(self) -> str:
        budget = f" after {self.shared_budget} steps" if self.shared_budget else ""
        sentences = [
            f"Return is the final policy's mean over {self.n_eval_episodes} deterministic"
            f" episodes{budget}."
        ]
        if any(run.summary.eval_on_preset_task for group in self.groups for run in group.runs):
            sentences.append(
                "All rows are evaluated on the task in the title, whichever they trained on."
            )
        if self.max_seeds > 1:
            sentences.append("Each row is a mean over seeds. Worst and Best are single seeds.")
        if self.max_seeds >= MIN_SEEDS_FOR_INTERVAL:
            sentences.append("Brackets show a 95% confidence interval.")
        sentences.append(
            "Learned counts the seeds that solve the task or, if it has no success criterion, are"
            " better than random."
        )
        if any(group.failed for group in self.groups) and not math.isnan(self.failure_return):
            sentences.append(
                f"A failed seed counts as {self.failure_return:.2f}, the lowest return of any seed"
                " or the random policy."
            )
        if self.full_names:
            sentences.append("Names with … are shortened; the HTML report lists them in full.")
        return " ".join(sentences)

    def format_seed_advice(self) -> str:
        """Name the command that trains enough seeds for the ranking and the equivalence test."""
        seed_range = f"0-{MIN_SEEDS_FOR_EQUIVALENCE - 1}"
        runs = [run for group in self.groups for run in group.runs + group.failed]
        advice = f"To train the {MIN_SEEDS_FOR_EQUIVALENCE} seeds that every test accepts,"
        if all("--optimize" in run.command.split() for run in runs):
            n_trial_seeds = math.ceil(MIN_SEEDS_FOR_EQUIVALENCE / 2)  # Twice as many are held out.
            return f"{advice} repeat the search with:\n  --n-trial-seeds {n_trial_seeds}"
        commands = {_replace_seeds(run.command, seed_range) for run in runs}
        command = commands.pop() if len(commands) == 1 else None
        if command:
            return f"{advice} run:\n  {command}"
        return f"{advice} repeat the training with:\n  --seed {seed_range}"

    def _format_conclusion(self) -> str:
        """State which groups are not significantly worse than the best one."""
        best_group, *other_groups = self.groups
        if not (other_groups and best_group.runs):
            return ""
        alpha = ALPHA / len(other_groups)  # Bonferroni correction
        best_returns = self.get_returns(best_group)
        tied_ranks = [
            rank
            for rank, group in enumerate(other_groups, start=2)
            if group.runs
            and not is_significantly_higher(best_returns, self.get_returns(group), alpha)
        ]
        if not tied_ranks:
            return "Rank 1 is significantly better than every other row."
        if best_group.n_seeds == 1:
            has_both_trainers = {group.algo for group in self.groups}.issuperset(PPO_ALGORITHMS)
            subject = (
                "this order or the trainers' equivalence" if has_both_trainers else "this order"
            )
            return f"One seed is not enough to test {subject}. {self.format_seed_advice()}"
        last_tied_rank = 1
        while last_tied_rank + 1 in tied_ranks:
            last_tied_rank += 1
        sentences = []
        if last_tied_rank > 1:
            sentences.append(f"Ranks 1 to {last_tied_rank} do not differ significantly.")
        if n_lower := sum(rank > last_tied_rank for rank in tied_ranks):
            sentences.append(
                "Lower rows that are not significantly worse than rank 1, due to high variance"
                f" between seeds: {n_lower}."
            )
        if self.max_seeds < MIN_SEEDS_FOR_EQUIVALENCE:
            sentences.append(self.format_seed_advice())
        return " ".join(sentences)


def _replace_seeds(command: str, seed_range: str) -> str | None:
    """Return a stored train.py `command` with other seeds, or None for any other command.

    >>> _replace_seeds("train.py --seed 1 2 -n 500", "0-9")
    'python train.py -n 500 --seed 0-9'
    """
    try:
        program, *arguments = shlex.split(command)
    except ValueError:  # A stored command may be truncated inside quotes.
        return None
    if program not in TRAIN_COMMANDS or "--optimize" in arguments or not command.isprintable():
        return None
    arguments = [argument for argument in arguments if not argument.startswith("--seed=")]
    while "--seed" in arguments:
        index = arguments.index("--seed")
        arguments[index:] = dropwhile(lambda value: value[:1] != "-", arguments[index + 1 :])
    return shlex.join([*TRAIN_COMMANDS[program], *arguments, "--seed", seed_range])


def format_timesteps(runs: Sequence[Run]) -> str:
    """Format the range of training steps of `runs`, including those of a `trained_agent`."""
    min_steps = min(run.total_timesteps for run in runs)
    max_steps = max(run.total_timesteps for run in runs)
    text = f"{min_steps:,}" if min_steps == max_steps else f"{min_steps:,} to {max_steps:,}"
    config = runs[0].config
    if config.trained_agent and not config.agent_steps:
        text += " plus the trained agent's"
    return text


def rank_groups(groups: Iterable[SeedGroup]) -> list[Ranking]:
    """Create one ranking per task, environment version and number of evaluation episodes.

    :param groups: Groups on any tasks.
    :return: The rankings, sorted by descending number of runs.
    """
    groups_by_task: defaultdict[tuple[Task, str, int], list[SeedGroup]] = defaultdict(list)
    for group in groups:
        groups_by_task[group.task, group.env_version, group.first_run.n_eval_episodes].append(group)
    rankings = [Ranking(task, members) for (task, *_), members in groups_by_task.items()]
    return sorted(rankings, key=lambda ranking: -sum(group.n_seeds for group in ranking.groups))
