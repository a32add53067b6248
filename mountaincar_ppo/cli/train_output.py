"""Console output of train.py, before and after training."""

from collections.abc import Sequence
from pathlib import Path

from mountaincar_ppo.cli.common import format_command, format_tensorboard_command
from mountaincar_ppo.cli.console import console, print_line, print_table
from mountaincar_ppo.cli.progress import get_trust_flags
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.runs.trust import EVALUATION_CODE_KEYS
from mountaincar_ppo.training.planning import Plan, list_task_settings
from mountaincar_ppo.training.search_runner import SearchResult
from mountaincar_ppo.training.summary import TrainingSummary

MAX_LISTED_VARIANTS = 12


def print_plan(plan: Plan, dashboard_url: str | None = None) -> None:
    """Print the planned runs and searches, with their warnings and hints."""
    if plan.new_runs:
        _print_new_runs(plan)
    elif n_unfinished := sum(not run.finished for run in plan.stored_runs):
        print_line(f"Resuming {n_unfinished} unfinished run(s) under {plan.log_folder}.")
    elif not plan.searches:
        print_line(f"Every run under {plan.log_folder} is finished.")
    for directory, search in plan.searches.items():
        base_config = search.base_config
        print_line(
            f"Searching {search.n_trials} trials with {base_config.algo} on {base_config.env},"
            f" in {directory}."
        )
        print_line(f"  Base settings: {search.format_base_config()}")
        print_line(f"  Search space:  {search.format_search_space()}")
        print_line(
            f"That takes up to {search.max_runs} runs: {len(search.trial_seeds)} seeds per trial"
            f" unless it is pruned, then {2 * len(search.held_out_seeds)} runs on held-out seeds."
        )
    if dashboard_url or plan.new_runs:
        print_line(f"TensorBoard: {dashboard_url or format_tensorboard_command(plan.log_folder)}")
    for message in [*plan.warnings, *plan.hints]:
        print_line(message)


def print_stop_hint() -> None:
    print_line("\nTensorBoard is still running. Press Ctrl-C to stop it.")


def _print_new_runs(plan: Plan) -> None:
    configs, presets = plan.new_runs, plan.presets
    runs = "1 run" if len(configs) == 1 else f"{len(configs)} runs"
    print_line(f"Training {runs} on {configs[0].env}.")
    variants = list(dict.fromkeys(map(_format_variant, configs)))
    for line in variants[:MAX_LISTED_VARIANTS]:
        print_line(f"  {line}")
    if len(variants) > MAX_LISTED_VARIANTS:
        print_line(f"  and {len(variants) - MAX_LISTED_VARIANTS} more variants")
    if presets and presets.warning:
        print_line(presets.warning)
    if any(config.settings.callback for config in configs) and any(
        config.algorithm.is_inhouse for config in configs
    ):
        print_line("Callbacks apply to SB3 only: the in-house runs train without them.")
    uses_default = any(
        config.preset == "default" and not config.algorithm.has_section for config in configs
    )
    if presets and uses_default and "article" in presets.names:
        difference = presets.format_difference("article", "default")
        print_line(f'"default" is the article\'s settings plus {difference}.')


def _format_variant(config: RunConfig) -> str:
    details = [*list_task_settings(config), f"{config.settings.total_steps:,} steps"]
    line = f"{config.variant}: {', '.join(details)}"
    if config.agent_steps:
        line += f" after the trained agent's {config.agent_steps:,}"
    return line


def print_summary(
    summary: TrainingSummary,
    curve_paths: Sequence[Path],
    log_folder: Path,
    dashboard_url: str | None = None,
) -> None:
    """Print the results, and the commands that inspect them."""
    if not (best := summary.best_run):
        return
    for text in summary.diagnoses:
        console.print(text)
    for table in summary.tables:
        print_table(table)
    for text in filter(None, [summary.verdict, *summary.remarks]):
        console.print(text)
    for path in curve_paths:
        print_line(f"Learning curves: {path}")
    print_line(f"TensorBoard:     {dashboard_url or format_tensorboard_command(log_folder)}")
    if summary.n_runs > 2:
        print_line(f"Full report:     {format_command('compare', 'runs', log_folder)}")
    flags = get_trust_flags([best.config], EVALUATION_CODE_KEYS)
    if summary.is_renderable:
        print_line(f"Render:          {format_command('evaluate', best.path, *flags, '--render')}")
    else:
        flags += ["--trace", "episode.csv"]
        print_line(f"Plot an episode: {format_command('evaluate', best.path, *flags)}")


def print_search(
    result: SearchResult,
    summary: TrainingSummary,
    curve_paths: Sequence[Path],
    dashboard_url: str | None = None,
) -> None:
    """Print the held-out results of a search, and the command that trains its best settings."""
    print_line(f"\nThe search took {result.n_runs} runs.")
    print_line("The best trial and the base settings, on held-out seeds:")
    print_summary(summary, curve_paths, result.directory, dashboard_url)
    if not result.preset_path:
        print_line("\nThe best trial is not significantly better than the base settings.")
        return
    print_line(f"\nThe best settings are saved in {result.preset_path}:\n")
    print_line(result.format_best_preset())
    print_line(f"Train it with:   {format_command('train', *result.get_train_arguments())}")
