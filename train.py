"""Train SB3 PPO and the in-house PPO, and log both to TensorBoard."""

import argparse
import sys
from contextlib import closing, suppress
from pathlib import Path

from mountaincar_ppo.cli import common
from mountaincar_ppo.config.algorithms import ALGORITHMS, PPO_ALGORITHMS
from mountaincar_ppo.errors import InputError
lazy from mountaincar_ppo.cli import train_output
lazy from mountaincar_ppo.cli.progress import LiveProgress
lazy from mountaincar_ppo.training.api import execute_plan
lazy from mountaincar_ppo.training.dashboard import Dashboard
lazy from mountaincar_ppo.training.planning import Plan, plan_resume, plan_training
lazy from mountaincar_ppo.training.summary import conclude, prepare_summary

RESUME_FLAGS = ("resume", "env", "trust", "jobs", "scheduler", "log_folder", "tensorboard")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line. Each `dest` except `resume` is a keyword of `train`."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Every combination of --algo, --preset, --sweep and --seed is one run.",
    )
    parser.add_argument(
        "--algo",
        nargs="+",
        action="extend",
        help=f"{', '.join(ALGORITHMS)}, or a subclass of an SB3 algorithm, as module.Class"
        f" (default: {' '.join(PPO_ALGORITHMS)})",
    )
    parser.add_argument(
        "--preset",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="from hyperparams.yml (default: default)",
    )
    parser.add_argument(
        "--seed",
        nargs="+",
        action="extend",
        help="numbers and ranges, as in 0 3 10-19 (default: 0)",
    )
    parser.add_argument(
        "-n", "--n-timesteps", metavar="N", help="the budget, rounded up to whole rollouts"
    )
    common.add_settings_arguments(parser)
    parser.add_argument(
        "--sweep",
        nargs="+",
        action="extend",
        metavar="KEY:A,B",
        help="train every combination of these values, and rank them",
    )
    parser.add_argument(
        "--optimize",
        action="store_const",
        const=True,
        help="search with Optuna: the default space, or --sweep with ranges like gamma:0.9..0.999",
    )
    parser.add_argument("--n-trials", type=int, metavar="N", help="for --optimize (default: 30)")
    parser.add_argument(
        "--n-trial-seeds",
        type=int,
        metavar="N",
        help="for --optimize: compare the best trials on N seeds, then test on 2N held-out seeds",
    )
    parser.add_argument(
        "--trained-agent",
        type=Path,
        metavar="RUN",
        help="start from that run's final model, or from an SB3 model.zip",
    )
    parser.add_argument(
        "--vec-normalize",
        type=Path,
        metavar="FILE",
        help="the VecNormalize statistics of a model.zip in --trained-agent",
    )
    parser.add_argument(
        "--eval-freq",
        metavar="N",
        help="steps between evaluations (default: up to ten per run; 0: only at the end)",
    )
    parser.add_argument(
        "--save-freq", metavar="N", help="save a snapshot of the model every N steps"
    )
    parser.add_argument(
        "--final-eval-episodes",
        metavar="N",
        help="episodes of the final evaluation (default: 100, or 20 on a custom environment)",
    )
    common.add_vec_env_argument(parser)
    common.add_log_folder_argument(parser)
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="serve TensorBoard on 127.0.0.1 during and after training, until Ctrl-C",
    )
    common.add_executor_arguments(parser)
    parser.add_argument(
        "--resume", type=Path, metavar="DIR", help="finish every unfinished run under DIR"
    )
    common.add_trust_argument(parser)
    return parser.parse_args()


def run_train_command(args: argparse.Namespace) -> int:
    """Train, with TensorBoard if requested, and return the exit status."""
    plan = create_plan(args)
    if not args.tensorboard:
        return train_and_summarize(plan)
    with closing(Dashboard(plan.log_folder)) as dashboard:
        status = train_and_summarize(plan, dashboard.url)
        with suppress(common.StopSignal):  # Training is over, so this is the normal exit.
            train_output.print_stop_hint()
            dashboard.wait()
    return status


def train_and_summarize(plan: Plan, dashboard_url: str | None = None) -> int:
    """Train the planned runs, print their summary and return the exit status."""
    train_output.print_plan(plan, dashboard_url)
    with LiveProgress() as progress:
        result = execute_plan(plan, progress, on_idle=lambda: prepare_summary(plan.new_runs))
    if result.failures:
        progress.print_resume_hint(len(result.failures), len(result.run_results))
    if result.runs:
        summary = conclude(result.runs)
        curve_paths = summary.save_curves(plan.log_folder)
        train_output.print_summary(summary, curve_paths, plan.log_folder, dashboard_url)
    for search in result.searches:
        summary = conclude(search.runs)
        curve_paths = summary.save_curves(search.directory)
        train_output.print_search(search, summary, curve_paths, dashboard_url)
    return 1 if result.failures else 0


def create_plan(args: argparse.Namespace) -> Plan:
    """Plan new runs, or the runs under `--resume`."""
    if not args.resume:
        return plan_training(**common.get_keyword_arguments(args, "tensorboard"))
    if other_keywords := list(common.get_keyword_arguments(args, *RESUME_FLAGS)):
        flag = other_keywords[0].replace("_", "-")
        raise InputError(f"--resume uses each run's stored settings; remove --{flag}")
    keywords = common.get_keyword_arguments(args, "resume", "log_folder", "tensorboard")
    return plan_resume(args.resume, **keywords)


def main() -> int:
    """Run the command and return its exit status."""
    args = parse_arguments()
    return common.run_command(lambda: run_train_command(args))


if __name__ == "__main__":
    sys.exit(main())
