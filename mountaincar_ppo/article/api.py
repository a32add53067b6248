"""Trains the variants that the article's claims need, and writes the report."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from mountaincar_ppo.article.claims import (
    METRICS,
    OUTCOMES,
    Claim,
    ClaimSuite,
    MetricsByVariant,
    compute_metrics,
    load_claim_suite,
)
from mountaincar_ppo.config.algorithms import INHOUSE_PPO
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.mountain_car import ARTICLE_TASK
from mountaincar_ppo.reports import plots
from mountaincar_ppo.reports.grouping import SeedGroup, get_algorithm_label
from mountaincar_ppo.reports.html_report import Report, Table
from mountaincar_ppo.reports.plots import Palette
from mountaincar_ppo.reports.ranking import Ranking
from mountaincar_ppo.reports.run_warnings import list_group_warnings
from mountaincar_ppo.reports.setup_tables import create_versions_table
from mountaincar_ppo.reports.statistics import MIN_SEEDS_FOR_EQUIVALENCE
from mountaincar_ppo.runs.discovery import StrPath
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.api import train_missing_runs
from mountaincar_ppo.training.base_configs import load_preset_configs
from mountaincar_ppo.training.executor import Executor, Progress, open_pool
from mountaincar_ppo.training.planning import to_list
from mountaincar_ppo.training.run_configs import check_run_count, plan_runs

ARTICLE_TIMESTEPS = 100_000


def check_article(
    algo: str = INHOUSE_PPO,
    seed: int | Sequence[int] = range(20),
    *,
    claim: int | Sequence[int] = (),
    n_timesteps: int = ARTICLE_TIMESTEPS,
    out: StrPath | None = None,
    log_folder: StrPath = "logs",
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Test the article's claims, reusing finished runs and training the missing ones.

    :param algo: Algorithm to train.
    :param seed: Seed or seeds of each variant.
    :param claim: Number or numbers of the claims to test; all by default. The Bonferroni
        correction always counts every claim, so the selection does not change any outcome.
    :param n_timesteps: Training budget, which some variants multiply.
    :param out: Report directory; `<log_folder>/article/report` by default.
    :param log_folder: Runs are stored in its subdirectory `article`.
    :param jobs: Number of parallel runs.
    :param scheduler: Address of a Dask scheduler to train on.
    :param progress: Receives progress updates.
    :return: The report, after it has been written.
    :raises InputError: If an argument is invalid.
    :raises TrainingError: If a run fails.
    """
    suite = load_claim_suite()
    log_directory = Path(log_folder, "article")
    seeds = to_list(seed)
    claim_numbers = to_list(claim)
    claims = suite.select_claims(claim_numbers)
    variants = suite.variants
    if claim_numbers:
        criteria = chain.from_iterable(selected.all_criteria for selected in claims.values())
        names = chain.from_iterable(criterion.variant_names for criterion in criteria)
        variants = {name: variants[name] for name in names}
    check_run_count(len(variants) * len(seeds))
    presets = [variant.preset for variant in variants.values()]
    base_configs = load_preset_configs(ARTICLE_TASK.env, presets, [algo]).with_budget(n_timesteps)
    config_by_preset = {config.preset: config for config in base_configs.configs}
    env_checker = EnvChecker()
    configs = {}
    for name, variant in variants.items():
        overrides = variant.overrides | {"n_timesteps": variant.budget_multiplier * n_timesteps}
        base_config = config_by_preset[variant.preset]
        configs[name] = plan_runs([base_config], [overrides], seeds, env_checker, eval_freq=0)

    all_configs = list(chain.from_iterable(configs.values()))
    with open_pool(jobs, scheduler) as pool:
        executor = Executor(pool, env_checker, progress or Progress())
        runs, warnings = train_missing_runs(all_configs, log_directory, executor)
    runs_by_variant = {name: [runs[config] for config in configs[name]] for name in configs}
    report = _create_report(suite, claims, runs_by_variant)
    report.notes += warnings
    return report.write_files(Path(out or log_directory / "report"))


def _create_report(
    suite: ClaimSuite, claims: Mapping[int, Claim], runs_by_variant: Mapping[str, Sequence[Run]]
) -> Report:
    """Create the report: the outcome of each claim, and the evaluation of each variant."""
    metrics = {name: list(map(compute_metrics, runs)) for name, runs in runs_by_variant.items()}
    first_runs = next(iter(runs_by_variant.values()))
    algo = first_runs[0].config.algo
    introduction = (
        f"Each variant was trained on {len(first_runs)} seeds with"
        f" {get_algorithm_label(algo)}. PPO does not learn with the article's settings, so"
        " most claims are tested on the preset default, which adds normalization. Every variant is"
        " evaluated on the article's task (step penalty 0.1, time limit 300), whatever it was"
        " trained on."
    )
    report = Report("The article's claims", [introduction])
    groups = {
        name: SeedGroup(runs[0].config.variant, tuple(runs))
        for name, runs in runs_by_variant.items()
    }
    ranking = Ranking(ARTICLE_TASK, list(groups.values()))
    report.notes += list_group_warnings(ranking.groups)

    outcome_table = _create_outcome_table(suite, claims, metrics)
    ranking_table = ranking.create_table()._replace(conclusion="")
    report.tables = [outcome_table, _create_metric_table(claims), ranking_table]
    if len(claims) == len(suite.claims):
        report.tables.insert(0, _create_count_table(outcome_table))
    report.csv_tables["verdicts"] = [
        dict(zip(outcome_table.columns, row, strict=True)) for row in outcome_table.rows
    ]
    report.csv_tables["runs"] = [
        {"variant": name, "seed": run.config.seed, **run_metrics}
        for name, runs in runs_by_variant.items()
        for run, run_metrics in zip(runs, metrics[name], strict=True)
    ]
    _add_plots(report, suite, groups, ranking)
    report.appendix.append(create_versions_table(ranking.groups))
    return report


def _add_plots(
    report: Report, suite: ClaimSuite, groups: Mapping[str, SeedGroup], ranking: Ranking
) -> None:
    """Add the learning curves and the final return of every seed to `report`."""
    if suite.ablation_sequence.keys() <= groups.keys():
        plotted_groups = {label: groups[name] for name, label in suite.ablation_sequence.items()}
        file_stem, caption = "ladder", "From the listing to default, one change at a time."
    else:
        plotted_groups = {ranking.get_label(group): group for group in ranking.groups}
        file_stem, caption = "curves", "The variants that these claims compare."
    palette = Palette(plotted_groups.values())
    learning_curves = plots.plot_learning_curves(plotted_groups, palette, ranking.title)
    report.figures[file_stem] = caption, learning_curves
    returns = {
        ranking.get_label(group): (group.returns, palette.get_color(group))
        for group in ranking.groups
    }
    report.figures["variants"] = (
        "Every seed, evaluated on the article's task. The colors match the learning curves.",
        plots.plot_seed_returns(returns),
    )


def _create_outcome_table(
    suite: ClaimSuite, claims: Mapping[int, Claim], metrics: MetricsByVariant
) -> Table:
    """Tabulate the outcome and the evidence of each claim."""
    rows = []
    for number, claim in claims.items():
        outcome, estimates = claim.evaluate_criteria(metrics, suite.confidence)
        evidence = "\n".join(map(suite.format_evidence, claim.all_criteria, estimates, strict=True))
        rows.append([str(number), claim.text, suite.get_preset(claim), outcome, evidence])
    note = "Each value is a mean over the seeds."
    conclusion = ""
    n_seeds = min(map(len, metrics.values()))
    if n_seeds < MIN_SEEDS_FOR_EQUIVALENCE:
        conclusion = (
            f"A verdict requires at least {MIN_SEEDS_FOR_EQUIVALENCE} seeds, got {n_seeds}."
        )
    else:
        note += (
            f" Brackets show {suite.confidence:.1%} confidence intervals, which gives all"
            f" {suite.n_tests} tests 95% simultaneous coverage. A claim holds if every interval is"
            " within its required bounds, and does not hold if any is entirely outside them."
        )
    columns = ["#", "Claim", "Preset", "Verdict", "Evidence"]
    return Table("Verdicts", columns, rows, note, text_columns=5, conclusion=conclusion)


def _create_metric_table(claims: Mapping[int, Claim]) -> Table:
    """Tabulate the definitions of the metrics that `claims` use."""
    names = {criterion.metric for claim in claims.values() for criterion in claim.all_criteria}
    rows = [[metric.label, metric.description] for name, metric in METRICS.items() if name in names]
    return Table("Metrics", ["Metric", "Definition"], rows, text_columns=2)


def _create_count_table(outcome_table: Table) -> Table:
    """Count the claims by preset and outcome."""
    counts_by_preset: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for _, _, preset, outcome, _ in outcome_table.rows:
        counts_by_preset[preset][outcome] += 1
    rows = [
        [preset, *(str(counts[outcome]) for outcome in OUTCOMES)]
        for preset, counts in counts_by_preset.items()
    ]
    return Table("Claims by preset", ["Preset", *map(str.capitalize, OUTCOMES)], rows)
