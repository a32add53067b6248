"""Compare saved runs, check a PPO implementation against SB3, or test the article's claims."""

import argparse
import json
import sys
from pathlib import Path

import mountaincar_ppo
from mountaincar_ppo import streams
from mountaincar_ppo.cli import common
from mountaincar_ppo.config.algorithms import INHOUSE_PPO, PPO_ALGORITHMS
lazy from mountaincar_ppo.cli.console import print_report
lazy from mountaincar_ppo.cli.evaluate_output import print_lockstep_summary
lazy from mountaincar_ppo.cli.progress import LiveProgress
lazy from mountaincar_ppo.cli.script_output import LiveScriptProgress, print_script_result
lazy from mountaincar_ppo.lockstep.comparison import summarize_results


def parse_arguments() -> argparse.Namespace:
    """Parse the command line. `handler` is the function that runs the subcommand."""
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)

    runs_parser = subparsers.add_parser(
        "runs", help=run_report.__doc__, description=run_report.__doc__
    )
    runs_parser.set_defaults(handler=run_report)
    runs_parser.add_argument(
        "folder", nargs="?", type=Path, metavar="LOG_DIR", help="(default: logs)"
    )
    runs_parser.add_argument("--out", type=Path, metavar="DIR", help="(default: LOG_DIR/report)")
    runs_parser.add_argument(
        "--margin",
        type=float,
        metavar="RETURN",
        help="equivalence margin (default: 2 on Mountain Car, else 5%% of SB3's median)",
    )
    common.add_trust_argument(runs_parser)

    lockstep_parser = subparsers.add_parser(
        "lockstep", help=run_lockstep.__doc__, description=run_lockstep.__doc__
    )
    lockstep_parser.set_defaults(handler=run_lockstep)
    lockstep_parser.add_argument("--preset", metavar="NAME", help="(default: default)")
    lockstep_parser.add_argument("--seed", type=int, help="(default: 0)")
    common.add_settings_arguments(lockstep_parser)
    common.add_log_folder_argument(lockstep_parser)

    article_parser = subparsers.add_parser(
        "article", help=run_article.__doc__, description=run_article.__doc__
    )
    article_parser.set_defaults(handler=run_article)
    article_parser.add_argument(
        "--claim", nargs="+", action="extend", type=int, metavar="N", help="(default: all 18)"
    )
    article_parser.add_argument("--algo", choices=PPO_ALGORITHMS, help=f"(default: {INHOUSE_PPO})")
    article_parser.add_argument("--seed", nargs="+", action="extend", help="(default: 0-19)")
    article_parser.add_argument(
        "-n",
        "--n-timesteps",
        type=int,
        metavar="N",
        help="override the article's training budget",
    )
    article_parser.add_argument(
        "--out", type=Path, metavar="DIR", help="(default: article/report in the log directory)"
    )
    common.add_log_folder_argument(article_parser)
    common.add_executor_arguments(article_parser)

    script_parser = subparsers.add_parser(
        "script",
        help=run_script_checker.__doc__,
        description=run_script_checker.__doc__,
        epilog="Arguments after `--` are passed to the script. It runs with your permissions.",
    )
    script_parser.set_defaults(handler=run_script_checker)
    script_parser.add_argument("script", type=Path, metavar="FILE")
    script_parser.add_argument(
        "--env", metavar="ID", help="the environment to check, if the script uses several"
    )
    script_parser.add_argument(
        "--checks-only", action="store_true", help="skip training on the real environment"
    )
    script_parser.add_argument("--json", action="store_true", help="print the results as JSON")
    script_parser.add_argument(
        "--seed",
        nargs="+",
        action="extend",
        help="training seeds; the checks use the first (default: 0)",
    )
    script_parser.add_argument(
        "--preset", metavar="NAME", help="the baselines' preset (default: default)"
    )
    script_parser.add_argument(
        "-n", "--n-timesteps", type=int, metavar="N", help="override the preset's training budget"
    )
    common.add_log_folder_argument(script_parser)
    common.add_jobs_argument(script_parser)

    argv = sys.argv[1:]
    if argv[:1] == ["script"] and "--" in argv:
        separator_index = argv.index("--")
        script_parser.set_defaults(arguments=argv[separator_index + 1 :])
        argv = argv[:separator_index]
    return parser.parse_args(argv)


def run_report(args: argparse.Namespace) -> int:
    """Compute statistics and write an HTML report from saved runs."""
    print_report(mountaincar_ppo.compare_runs(**common.get_keyword_arguments(args, "handler")))
    return 0


def run_lockstep(args: argparse.Namespace) -> int:
    """Run SB3 PPO and the in-house PPO with identical weights and samples, and compare them."""
    cases = mountaincar_ppo.check_lockstep(**common.get_keyword_arguments(args, "handler"))
    summary = summarize_results(cases)
    print_lockstep_summary(cases, summary)
    return 0 if summary.passed else 1


def run_article(args: argparse.Namespace) -> int:
    """Train on many seeds, and test each of the article's claims."""
    with LiveProgress() as progress:
        report = mountaincar_ppo.check_article(
            **common.get_keyword_arguments(args, "handler"), progress=progress
        )
    print_report(report)
    return 0


def run_script_checker(args: argparse.Namespace) -> int:
    """Check your unmodified PPO script or notebook for bugs, and compare it with SB3."""
    stdout = streams.reserve_stdout() if args.json else sys.stdout
    options = common.get_keyword_arguments(args, "handler", "json")
    with LiveScriptProgress() as progress:
        result = mountaincar_ppo.check_script(**options, progress=progress)
    print_script_result(result, args.log_folder)
    if args.json:
        print(json.dumps(result.to_dict(), indent=2), file=stdout, flush=True)
    has_failed = "fail" in result.checks.values() or result.failures
    return 1 if has_failed or result.learned is False else 0


def main() -> int:
    """Run the command and return its exit status."""
    args = parse_arguments()
    return common.run_command(lambda: args.handler(args))


if __name__ == "__main__":
    sys.exit(main())
