from pathlib import Path

from mountaincar_ppo.script_checker.checks import CHECKS
from mountaincar_ppo.script_checker.probe_envs import ProbeRunConfig, TruncationProbe
from mountaincar_ppo.script_checker.profiling import detect_compatibility_options, profile_script
from mountaincar_ppo.script_checker.runner import ScriptRunner
from mountaincar_ppo.training.pool import LocalPool
from tests.helpers import MOUNTAIN_CAR, ROOT, SEED

TINY_PPO = Path(__file__).with_name("tiny_ppo.py")
MAKE_ENV = (
    f"import gymnasium as gym, numpy as np\nenv = gym.make('{MOUNTAIN_CAR}', 100)\nenv.reset()\n"
)
SHORT_RUN = ProbeRunConfig(TruncationProbe(), SEED, 50)
# Source replacements that shorten the rollouts and episodes of each benchmark script.
SHORTER_ROLLOUTS = {
    "discrete": {"150, 400": "50, 140"},
    "episodic": {"steps=200": "steps=20"},
    "full_batch": {"2048": "100", "== 300": "== 50", "range(10)": "range(2)"},
    "stock_sb3": {": 256": ": 25", ": 300": ": 20"},
    "vectorized": {"4, 256": "4, 25", "steps=300": "steps=20", "), 8)": "), 2)"},
}


def create_runner(path, *arguments):
    return ScriptRunner(path, [*map(str, arguments)], LocalPool(1))


def run_script(path, *arguments, config=SHORT_RUN):
    """Return the trace of one run with the default options."""
    return create_runner(path, *arguments).get_traces(config)[0]


def detect_and_run(path, **options):
    """Return the detected compatibility options, and the trace of a short run with them."""
    runner = create_runner(path)
    runner.update_options(**options)
    detect_compatibility_options(runner, SHORT_RUN)
    return runner.options, runner.get_traces(SHORT_RUN)[0]


def create_profile(path, flags=""):
    return profile_script(create_runner(path, *flags.split()), SEED)


def run_checks(path, flags, *names):
    profile = create_profile(path, flags)
    return [CHECKS[name].run(profile) for name in names]


def copy_script(path, replacements):
    """Write a modified copy of `path` to the working directory."""
    source = path.read_text("utf-8")
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    target = Path.cwd() / path.name
    target.write_text(source, "utf-8")
    return target


def copy_benchmark_script(style, replacements=None):
    path = ROOT / "benchmarks" / "scripts" / f"{style}.py"
    return copy_script(path, SHORTER_ROLLOUTS[style] | (replacements or {}))


def find_location(path, text):
    lines = enumerate(path.read_text("utf-8").splitlines(), start=1)
    return f"{path.name}:{next(number for number, line in lines if text in line)}"
