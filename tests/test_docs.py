"""Tests of the documentation: its introductory commands on short budgets, links and names."""

import json
import re
import shlex
import shutil

import pytest
from PIL import Image

from mountaincar_ppo.config.settings import SETTING_KEYS
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.script_checker.checks import CHECKS
from tests.helpers import MOUNTAIN_CAR, ROOT, run_command

PAGES = [
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
]
WALKTHROUGH = "docs/walkthrough.md"


def read_file(name):
    return (ROOT / name).read_text("utf-8")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_file(page), re.DOTALL)


def find_commands(page):
    lines = [line for block in find_code_blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def run_documented_command(argv, directory):
    """Run `argv` on a short budget and return its stdout. Nothing is installed or served."""
    match argv:
        case ["make", "train"]:
            assert "python train.py $(ARGS)" in read_file("Makefile")
            return run_documented_command(["python", "train.py"], directory)
        case ["make", "test"]:
            assert "\ntest:" in read_file("Makefile")
        case ["source", ".venv/bin/activate"]:
            assert "VENV ?= .venv\n" in read_file("Makefile")
        case ["tensorboard", "--logdir", log_directory, *_]:
            assert list((directory / log_directory).rglob("events.*"))
        case ["cp", source, target]:
            shutil.copy(ROOT / source, directory / target)
        case ["python", script, *arguments]:
            arguments = apply_short_budget(script, arguments)
            process = run_command(script.removesuffix(".py"), *arguments, cwd=directory)
            assert "leaked" not in process.stderr
            return process.stdout
        case _:
            pytest.fail(f"unsupported command: {shlex.join(argv)}")
    return ""


def apply_short_budget(script, arguments):
    match script, arguments:
        case "train.py", [*others, "--save-freq", _]:
            return [*others, "--save-freq", 2048, "-n", 4096, "--final-eval-episodes", 2]
        case "train.py", _:
            return [*arguments, "-n", 2048, "--final-eval-episodes", 2]
        case "compare.py", ["lockstep"]:
            return [*arguments, "--hyperparams", "n_steps:256", "n_epochs:2"]
    return arguments


def test_readme_commands_train_both_trainers_and_write_gif(tmp_path):
    commands = find_commands("README.md")
    output = "".join(run_documented_command(argv, tmp_path) for argv in commands)

    (tensorboard_command,) = (argv for argv in commands if argv[0] == "tensorboard")
    assert shlex.join(tensorboard_command) in output
    assert "normalize: true" in output
    assert "random" in output.lower()
    assert "\x1b" not in output
    assert (tmp_path / "car.gif").exists()
    variant_directory = tmp_path / "logs" / MOUNTAIN_CAR / "default"
    for algo in ("ppo", "inhouse"):
        result = Run(variant_directory / f"{algo}_seed0").summary.eval
        assert f"{result.shaped_return:.2f} ± {result.shaped_return_std:.2f}" in output
        assert (f"default/{algo}_seed0 did not learn" in output) == (result.success_rate < 0.95)
    with Image.open(variant_directory / "learning_curves.png") as image:
        assert image.width > 500


def test_chinese_readme_has_only_tested_commands():
    tested_commands = find_commands("README.md") + find_commands(WALKTHROUGH)
    assert [argv for argv in find_commands("README.zh-CN.md") if argv not in tested_commands] == []


def test_walkthrough_commands_write_report_and_gif(tmp_path):
    commands = find_commands(WALKTHROUGH)[:-1]  # The next test runs the script checker.
    commands.remove(["python", "train.py"])  # The README's test runs this command.
    output = "".join(run_documented_command(argv, tmp_path) for argv in commands)

    assert "listing/inhouse_seed0" in output
    assert "agree at every stage" in output
    assert (tmp_path / "logs/report/maps_1.png").exists()
    with Image.open(tmp_path / "learning.gif") as gif:
        assert gif.width == 2 * 300 + 16  # two panels and a gap


def test_script_checker_detects_walkthrough_bugs(tmp_path):
    source = read_file("examples/ppo_from_scratch.py")
    edits = [("49, 2048, 10", "49, 320, 2"), ("(128, 128)", "(32, 32)")]  # for speed
    for diff in find_code_blocks(WALKTHROUGH, "diff"):
        edits.append([line[1:] for line in diff.splitlines()])
    for old_text, new_text in edits:
        assert source.count(old_text) == 1
        source = source.replace(old_text, new_text)
    script = tmp_path / "my_ppo.py"
    script.write_text(source, "utf-8")

    arguments = find_commands(WALKTHROUGH)[-1][2:]
    process = run_command("compare", *arguments, "--json", cwd=tmp_path, status=1)

    checks = json.loads(process.stdout)["checks"]
    assert checks.keys() == CHECKS.keys()
    assert {name for name in checks if checks[name] == "fail"} == {"timeout", "first_ratio"}
    assert "2 failed" in process.stderr
    assert "`terminated`" in process.stderr  # in the suggested fix
    assert list(tmp_path.iterdir()) == [script]


def test_settings_page_lists_every_key():
    first_cells = re.findall(r"^\| (.*?) \|", read_file("docs/settings.md"), re.MULTILINE)
    documented_keys = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    assert set(SETTING_KEYS) - documented_keys == set()


def test_paths_in_contributing_layout_exist():
    section = read_file("CONTRIBUTING.md").partition("## Layout")[2].partition("## Style")[0]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", section)
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "mountaincar_ppo" / path).exists(), path


@pytest.mark.parametrize("page", sorted(PAGES))
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", read_file(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors
