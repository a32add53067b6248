"""Per-group statistics, the trainer equivalence test and the optimality gap of a report."""

import math
from collections.abc import Sequence
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.config.algorithms import INHOUSE_PPO, SB3_PPO
from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.reports.grouping import SeedGroup, get_algorithm_label
from mountaincar_ppo.reports.html_report import Table
from mountaincar_ppo.reports.ranking import Ranking
from mountaincar_ppo.reports.reference_policies import ReferenceReturns
from mountaincar_ppo.reports.statistics import (
    MIN_SEEDS_FOR_EQUIVALENCE,
    MIN_SEEDS_FOR_INTERVAL,
    Estimate,
    bootstrap_statistic,
    compute_iqm,
    estimate_proportion,
    find_steps_to_return,
    is_within_range,
)
from mountaincar_ppo.reports.success_criteria import (
    count_true,
    has_learned,
    is_better_than_random,
    is_solved,
)

RELATIVE_MARGIN = 0.05  # of SB3 PPO's median return, for a task without `TaskMetadata`
MAX_TOP_GROUPS = 6
EQUIVALENCE_OUTCOMES = {True: "equivalent", False: "different", None: "not enough evidence"}
COLUMN_NOTES = {
    "IQM": "IQM is the interquartile mean of the seeds' returns. Brackets show 95% confidence"
    " intervals.",
    "Steps to 70": "Steps to 70 is the median over seeds of the first step at which the last 10"
    " training episodes have a mean return of 70.",
}


class GroupResult(NamedTuple):
    """The statistics of one group over its seeds."""

    group: SeedGroup
    n_learned: int | None  # None if the baseline is unavailable
    n_better_than_random: int | None
    iqm: Estimate
    steps_to_target: list[float]  # per seed, infinite if not reached; empty without a target
    steps_per_second: float


class EquivalenceResult(NamedTuple):
    """The equivalence test of the two PPO trainers on one variant."""

    sb3: SeedGroup
    inhouse: SeedGroup
    difference: Estimate
    margin: float
    outcome: str


def summarize_group(ranking: Ranking, group: SeedGroup) -> GroupResult:
    """Compute the statistics of `group`, counting its failed seeds as `ranking` does."""
    steps = []
    if metadata := get_task_metadata(group.task):
        steps = [find_steps_to_return(metadata.target_return, *curve) for curve in group.curves]
        steps += [math.inf] * len(group.failed)
    return GroupResult(
        group,
        count_true(map(has_learned, group.runs)),
        count_true(map(is_better_than_random, group.runs)),
        bootstrap_statistic(compute_iqm, ranking.get_returns(group)),
        steps,
        median([run.summary.steps_per_second for run in group.runs] or [math.nan]),
    )


def compare_trainers(ranking: Ranking, margin: float | None = None) -> list[EquivalenceResult]:
    """Test SB3 PPO and the in-house PPO for equivalence on each variant that both were run on."""
    results = []
    for inhouse, sb3 in product(ranking.groups, repeat=2):
        is_pair = (inhouse.algo, sb3.algo) == (INHOUSE_PPO, SB3_PPO)
        if is_pair and inhouse.runs and sb3.runs and _get_pair_key(inhouse) == _get_pair_key(sb3):
            pair_margin = margin or _get_default_margin(sb3)
            difference, outcome = assess_equivalence(
                ranking.get_returns(inhouse), ranking.get_returns(sb3), pair_margin
            )
            results.append(EquivalenceResult(sb3, inhouse, difference, pair_margin, outcome))
    return results


def _get_pair_key(group: SeedGroup) -> object:
    """Return the configuration without the algorithm, and without SB3's callbacks."""
    settings = group.config.settings.model_copy(update={"callback": ()})
    return group.config.config_key._replace(algo="", settings=settings), group.version.environment


def assess_equivalence(
    returns: Sequence[float], baseline_returns: Sequence[float], margin: float
) -> tuple[Estimate, str]:
    """Return the difference of the interquartile means, and one of `EQUIVALENCE_OUTCOMES`.

    Equivalence requires the whole confidence interval to be within ±`margin`. An interval that
    merely includes zero is not evidence of it.
    """
    difference = bootstrap_statistic(compute_iqm, returns, baseline_returns)
    has_enough_seeds = min(len(returns), len(baseline_returns)) >= MIN_SEEDS_FOR_EQUIVALENCE
    is_equivalent = is_within_range(difference, -margin, margin) if has_enough_seeds else None
    return difference, EQUIVALENCE_OUTCOMES[is_equivalent]


def _get_default_margin(baseline: SeedGroup) -> float:
    if metadata := get_task_metadata(baseline.task):
        return metadata.margin
    return RELATIVE_MARGIN * math.fabs(median(baseline.returns))


def create_details_table(ranking: Ranking, results: Sequence[GroupResult]) -> Table:
    """Create the table of robust statistics, sample efficiency and speed."""
    # Without a success criterion, "Better than random" would duplicate the ranking's "Learned".
    has_criterion = any(
        is_solved(run) is not None for group in ranking.groups for run in group.runs
    )
    rows = []
    for group, n_learned, n_better, iqm, steps, steps_per_second in results:
        n_seeds = group.n_seeds
        seed_cells = ["", "", "", ""]
        if n_seeds >= MIN_SEEDS_FOR_INTERVAL:
            percentile_5, percentile_50 = np.percentile(ranking.get_returns(group), [5, 50])
            learned = "" if n_learned is None else f"{estimate_proportion(n_learned, n_seeds):.0%}"
            seed_cells = [learned, f"{iqm:.2f}", f"{percentile_50:.2f}", f"{percentile_5:.2f}"]
        rows.append(
            [
                ranking.get_label(group),
                "" if n_better is None or not has_criterion else f"{n_better}/{n_seeds}",
                *seed_cells,
                _format_median_steps(steps) if steps else "",
                f"{steps_per_second:,.0f}" if group.runs else "",
            ]
        )
    columns = ["Variant", "Better than random", "Learned", "IQM", "Median", "5th pct."]
    table = Table("Details", [*columns, "Steps to 70", "Steps/s"], rows).drop_empty_columns()
    notes = [note for column, note in COLUMN_NOTES.items() if column in table.columns]
    return table._replace(note=" ".join(notes))


def _format_median_steps(steps: list[float]) -> str:
    median_steps = np.median(steps)
    text = "never" if median_steps == math.inf else f"{median_steps:,.0f}"
    n_reached = len(steps) - steps.count(math.inf)
    if 0 < n_reached < len(steps):
        text += f" ({n_reached} of {len(steps)} seeds)"
    return text


def create_equivalence_table(ranking: Ranking, results: Sequence[EquivalenceResult]) -> Table:
    """Create the table of equivalence tests, with one row per variant."""
    sb3_label, inhouse_label = get_algorithm_label(SB3_PPO), get_algorithm_label(INHOUSE_PPO)
    rows = []
    for sb3, inhouse, difference, margin, outcome in results:
        variant = ranking.variant_labels[inhouse.variant]
        if sb3.version.training:  # The variant alone does not identify the SB3 group.
            variant = f"{ranking.get_label(inhouse)} vs. {ranking.get_label(sb3)}"
        seed_counts = f"{inhouse.n_seeds} and {sb3.n_seeds}"
        rows.append([variant, outcome, seed_counts, f"{difference:+.2f}", f"±{margin:.3g}"])
    return Table(
        f"{inhouse_label} vs. {sb3_label}",
        ["Variant", "Verdict", "Seeds", "Difference in IQM", "Margin"],
        rows,
        f"The difference is {inhouse_label} minus {sb3_label}. Equivalent: the whole confidence"
        " interval is within the margin. Different: it is entirely outside. A verdict requires at"
        f" least {MIN_SEEDS_FOR_EQUIVALENCE} seeds per algorithm.",
        text_columns=2,
    )


def create_optimality_gap_table(ranking: Ranking, references: ReferenceReturns) -> Table:
    """Compare the best groups and the reference policies with the optimal policy."""
    returns = list(references.returns.items())
    if ranking.random_result:
        returns.append(("random policy", ranking.random_result.shaped_return))
    for group in ranking.groups[:MAX_TOP_GROUPS]:
        returns.append((ranking.get_label(group), ranking.estimate_return(group).value))
    rows = [
        [label, f"{value:.2f}", f"{references.optimal_return - value:.2f}"]
        for label, value in sorted(returns, key=lambda item: -item[1])
    ]
    note = f"The optimal policy is a numerical solution: {references.method}."
    return Table("Optimality gap", ["Policy", "Return", "Gap"], rows, note)


def create_group_row(ranking: Ranking, result: GroupResult) -> dict[str, object]:
    """Create a row of groups.csv."""
    group, steps = result.group, result.steps_to_target
    row: dict[str, object] = {"group": group.name, "variant": group.variant}
    row |= {"algo": group.algo, "env": group.config.env, "preset": group.config.preset}
    row |= {"task": ranking.task_description, "seeds": group.n_seeds, "failed": len(group.failed)}
    row |= {"learned": result.n_learned, "beat_random": result.n_better_than_random}
    if result.n_learned is not None and group.n_seeds >= MIN_SEEDS_FOR_INTERVAL:
        learned = estimate_proportion(result.n_learned, group.n_seeds)
        row |= {"learned_share_low": learned.low, "learned_share_high": learned.high}
    row["score"], row["score_low"], row["score_high"] = ranking.estimate_return(group)
    row["iqm"], row["iqm_low"], row["iqm_high"] = result.iqm
    if steps:
        row |= {"median_steps_to_70": np.median(steps), "never_reached_70": steps.count(math.inf)}
    row |= {f"info.{keyword}": mean for keyword, mean in group.info.items()}
    return row | {"steps_per_second": result.steps_per_second}
