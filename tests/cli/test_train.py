"""The train.py command: its results, its output and its rejection of invalid input."""

import os
import pty
import resource
import subprocess
import sys
from statistics import median

import pytest

import train as train_script
from mountaincar_ppo import InputError, train
from mountaincar_ppo.runs.run import Run
from tests.helpers import MOUNTAIN_CAR, ROOT, SEED, get_command_line, run_command


@pytest.mark.parametrize(
    ("preset", "n_timesteps", "should_learn"),
    [("default", None, 1), ("article", None, 0), ("tuned", 30_000, 1)],
)
def test_default_and_tuned_presets_learn_and_article_does_not(
    tmp_path, preset, n_timesteps, should_learn
):
    # A return is below −29 without the goal, and about 80 with it. The median ignores an outlier.
    seeds = range(SEED, SEED + 3)
    paths = train(
        "inhouse",
        preset,
        seed=seeds,
        n_timesteps=n_timesteps,
        eval_freq=0,
        final_eval_episodes=10,
        log_folder=tmp_path,
    )
    assert (median(Run(path).summary.eval.shaped_return for path in paths) > 25) == should_learn


def test_terminal_shows_progress_bars(tmp_path):
    primary_fd, secondary_fd = pty.openpty()
    arguments = get_command_line("train", "--algo", "inhouse", "-n", 10**9, "-f", tmp_path)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with (
        subprocess.Popen(arguments, stdout=secondary_fd, env=environment) as process,
        os.fdopen(primary_fd, "rb") as terminal,
    ):
        os.close(secondary_fd)
        try:
            assert any("━" in line.decode() for line in iter(terminal.readline, b""))
        finally:
            process.kill()


def test_inhouse_run_needs_no_torch_or_optional_library(tmp_path):
    modules = ["torch", "stable_baselines3", "optuna", "distributed", "onnx", "IPython"]
    script = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    script += "import runpy; runpy.run_path('train.py', run_name='__main__')"
    subprocess.run(
        [sys.executable, "-c", script, "--algo", "inhouse", "-n", "10", "-f", tmp_path],
        cwd=ROOT,
        check=True,
    )
    assert len(list(tmp_path.rglob("summary.json"))) == 1


@pytest.mark.parametrize("script", ["train", "evaluate", "compare"])
def test_help_does_not_import_numpy(script):
    process = run_command(script, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "usage:" in process.stdout
    assert "argparse" in process.stderr
    assert "numpy" not in process.stderr


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))


def assert_rejected_under_memory_limit(tmp_path, arguments, message):
    """Assert a one-line error. The memory limit shows that it precedes any large allocation."""
    error = run_command(
        "train", "-f", tmp_path / "logs", *arguments, status=2, preexec_fn=limit_memory
    ).stderr
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--preset default tunde", "did you mean 'tuned'"),
        ("--algo inhose", "did you mean 'inhouse'"),
        ("--env MountainCarContinous-v0", f"did you mean '{MOUNTAIN_CAR}'"),
        ("--env LunarLanderContinuous-v2", "did you mean 'LunarLanderContinuous-v3'"),
        ("--env no_such_module:Car-v0", "no_such_module"),
        ("--hyperparams learning_rat:1e-3", "did you mean 'learning_rate'"),
        ("--algo trpo --hyperparams clip_range:0.1", "trpo has no setting 'clip_range'"),
        ("-n 0", "n_timesteps"),
        ("-n 5 --hyperparams n_timesteps:6", "twice"),
        ("--hyperparams learning_rate:0,0003", "learning_rate: should be a positive number"),
        ("--sweep gamma:", "key:value"),
        ("--sweep gamma:1,0 gamma:0.5", "duplicate key"),
        ("--jobs 0", "--jobs"),
        ("--eval-freq often", "eval_freq"),
        ("--conf-file nowhere.yml", "nowhere.yml"),
        ("--resume tests --seed 3", "remove --seed"),
        ("--resume docs", "no runs under docs"),
    ],
)
def test_invalid_argument_is_rejected_before_creating_log_directory(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["train.py", "-f", str(tmp_path / "logs"), *arguments.split()])
    with pytest.raises(InputError) as error:
        train_script.run_train_command(train_script.parse_arguments())
    assert message in str(error.value)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hyperparams n_steps:1e9", "over the limit"),
        ("--hyperparams net_arch:[1e5,1e5]", "over the limit"),
        ("--seed 0-999999999", "10,000 runs"),
        ("--seed 0-5000", "10,002 runs"),
        ("--conf-file /dev/zero", "256 KiB"),
    ],
)
def test_oversized_input_is_rejected_before_allocation(tmp_path, arguments, message):
    assert_rejected_under_memory_limit(tmp_path, arguments.split(), message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30)),
            "aliases",
        ),
        ("a: &a [*a]", "aliases"),
        ("[" * 100_000, "64 levels"),
    ],
    ids=["expansion", "cycle", "nesting"],
)
def test_conf_file_beyond_parser_limits_is_rejected(tmp_path, content, message):
    (tmp_path / "big.yml").write_text(content)
    assert_rejected_under_memory_limit(tmp_path, ["--conf-file", tmp_path / "big.yml"], message)


def test_missing_box2d_error_shows_install_command(tmp_path):
    (tmp_path / "Box2D.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert (
        'pip install ".[box2d]"'
        in run_command("train", "--env", "BipedalWalker-v3", status=2, env=environment).stderr
    )
