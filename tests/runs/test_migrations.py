"""Stored runs of every released format. A new setting without a migration fails these tests."""

import json
import re
import shutil

import numpy as np
import pytest
from stable_baselines3 import PPO

from mountaincar_ppo import InputError, compare_runs, evaluate, load_policy, results, resume
from mountaincar_ppo.config.yaml_io import parse_yaml
from mountaincar_ppo.numerics.arrays import hash_arrays
from mountaincar_ppo.runs import migrations
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.runs.script_runs import ScriptRun
from tests.helpers import ROOT, SMALL_SETTINGS, create_config, create_trainer

pytestmark = pytest.mark.usefixtures("in_process")

FIXTURES = ROOT / "tests/fixtures"
VERSIONS_WITH_FIXTURES = [
    version for version in migrations.ADDED_SETTINGS if (FIXTURES / f"format_{version}").is_dir()
]


def read_stored_config(version=1):
    return (FIXTURES / f"format_{version}/ppo_finished/config.yml").read_text()


def test_every_format_has_fixtures():
    assert list(migrations.ADDED_SETTINGS) == VERSIONS_WITH_FIXTURES


@pytest.mark.parametrize("version", VERSIONS_WITH_FIXTURES)
@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
def test_stored_run_evaluates_and_resumes(tmp_path, version, algo):
    log_directory = shutil.copytree(FIXTURES / f"format_{version}", tmp_path / "logs")
    finished, interrupted = (
        Run(log_directory / f"{algo}_{status}") for status in ("finished", "interrupted")
    )
    (result,) = evaluate(finished.path)
    assert result["shaped_return"] == pytest.approx(finished.summary.eval.shaped_return, abs=1e-4)

    original_config = (interrupted.path / "config.yml").read_bytes()
    resume(interrupted.path)
    assert (interrupted.path / "config.yml").read_bytes() == original_config
    # The checkpoint is at step 128. No update occurs before the episode that ends at step 150,
    # so rounding differences between CPUs have not been amplified yet.
    actual, expected = interrupted.read_episodes(), finished.read_episodes()
    np.testing.assert_array_equal(actual["step"], expected["step"])
    np.testing.assert_allclose(actual["raw_return"][:3], expected["raw_return"][:3], atol=1e-4)
    # The four remaining Adam steps bound the difference in each weight.
    actual, expected = (run.read_arrays("final.npz") for run in (interrupted, finished))
    for name in (name for name in expected if "rms" not in name):
        np.testing.assert_allclose(actual[name], expected[name], atol=0.01)


def test_format_2_sb3_run_with_rescaled_actions_resumes(tmp_path):
    log_directory = shutil.copytree(FIXTURES / "format_2_rescaled", tmp_path / "logs")
    finished, interrupted = (
        Run(log_directory / f"ppo_{status}") for status in ("finished", "interrupted")
    )
    resume(interrupted.path)
    actual, expected = (run.read_episodes()["raw_return"][:3] for run in (interrupted, finished))
    np.testing.assert_allclose(actual, expected, atol=1e-2)
    (result,) = evaluate(finished.path)
    assert result["raw_return"] == pytest.approx(finished.summary.eval.raw_return, abs=1e-2)


def test_format_2_trained_agent_gets_checksum_and_steps():
    run = Run(FIXTURES / "format_2_agent/finished")
    agent = Run(FIXTURES / "format_2/inhouse_finished")
    assert run.total_timesteps == agent.summary.timesteps + 128
    assert run.config.agent_checksum == hash_arrays(agent.read_arrays("final.npz"))


def test_format_1_settings_keep_original_behavior():
    settings = Run(FIXTURES / "format_1/ppo_finished").config.settings
    assert (settings.normalize_advantage, settings.rescale_actions) == (True, False)
    assert (settings.activation_fn, settings.target_kl, settings.clip_range_vf) == (
        "tanh",
        None,
        None,
    )


def test_format_2_unquoted_no_is_parsed_as_string(tmp_path):
    text = read_stored_config(2).replace("env_kwargs: {}", "env_kwargs: {language: no}")
    (tmp_path / "config.yml").write_text(text)
    assert Run(tmp_path).config.settings.env_kwargs == {"language": "no"}


def test_stored_script_run_loads(tmp_path):
    """The script took action 0 for ten episodes of 40 steps."""
    log_directory = shutil.copytree(FIXTURES / "script_format_1", tmp_path / "logs")
    (row,) = results(log_directory)
    assert (row["variant"], row["status"], row["timesteps"]) == ("still.py", "finished", 400)
    (cells,) = compare_runs(log_directory).tables[0].rows
    assert any(cell.startswith("-4.0") for cell in cells)


def test_script_config_is_written_with_stored_keys():
    run = ScriptRun(FIXTURES / "script_format_1/finished")
    expected = json.loads((run.path / "script.json").read_bytes())
    assert run.config.script_time_limit == expected["own_time_limit"]
    assert json.loads(run.config.to_bytes()) == expected


def test_model_zip_policy_class_path_is_stable(tmp_path):
    trainer = create_trainer(create_config("ppo", **SMALL_SETTINGS))
    (tmp_path / "model.zip").write_bytes(trainer.export_files()["model.zip"])
    policy = type(PPO.load(tmp_path / "model.zip", device="cpu").policy)
    # The model.zip of every release stores this import path.
    assert f"{policy.__module__}.{policy.__name__}" == "mountaincar_ppo.sb3.policy.ArticlePolicy"


def test_migration_uses_added_settings_instead_of_defaults(monkeypatch):
    """Simulate a future format that adds `gamma` and a TRPO-only key."""
    next_version = max(migrations.ADDED_SETTINGS) + 1
    monkeypatch.setitem(migrations.ADDED_SETTINGS, next_version, {"gamma": 0.5, "cg_damping": 9})
    document = parse_yaml(read_stored_config().replace("  gamma: 0.99\n", ""))
    config = migrations.from_document(document)
    assert (config.settings.gamma, config.settings.cg_damping) == (0.5, 0.1)

    migrated = migrations.to_document(config)
    assert (migrated["format_version"], migrations.from_document(migrated)) == (
        next_version,
        config,
    )
    del migrated["settings"]["gamma"]
    with pytest.raises(InputError, match="truncated: the setting gamma"):
        migrations.from_document(migrated)


@pytest.mark.parametrize("version", [1, "current"])
def test_truncated_config_is_rejected_or_unchanged(trained_runs, tmp_path, version):
    current_text = (trained_runs["ppo"] / "config.yml").read_text()
    text = current_text if version == "current" else read_stored_config(version)
    outcomes = []
    # Every line end, and every position in a line with a number, which may remain a number.
    lines = list(re.finditer(r".*\n", text))
    numeric_lines = [line for line in lines if re.search(r"\d\d", line[0])]
    ends = {line.end() for line in lines}
    ends.update(*(range(line.start() + line[0].find(":"), line.end()) for line in numeric_lines))
    for end in sorted(ends, reverse=True):
        (tmp_path / "config.yml").write_text(text[:end])
        try:
            outcomes.append(Run(tmp_path).config)
        except InputError as error:
            outcomes.append("config.yml" in str(error))
    assert set(outcomes) == {outcomes[0], True}


@pytest.mark.parametrize(
    ("version", "message"),
    [(99, "99 is newer.*upgrade"), (0, "unknown format version 0"), ("x", "corrupt")],
)
def test_unknown_format_version_is_rejected(tmp_path, version, message):
    (tmp_path / "config.yml").write_text(
        read_stored_config().replace("version: 1", f"version: {version}")
    )
    with pytest.raises(InputError, match=rf"config\.yml.*{message}"):
        _ = Run(tmp_path).config


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("diverged", "divergence"),
        ("worker_died", "infrastructure"),
        ("env_worker_died", "infrastructure"),
        ("out_of_memory", "infrastructure"),
        ("exception", "exception"),
    ],
)
def test_failure_kind_is_inferred_from_format_4_error_file(name, kind):
    assert Run(FIXTURES / "format_4_failed" / name).failure_kind == kind


def test_format_4_model_zip_matches_final_model():
    path = FIXTURES / "format_4_model/ppo_finished"
    observations = np.random.default_rng(0).normal(-0.5, 0.01, (20, 2)) * [1, 0.01]
    actual, _ = PPO.load(path / "model.zip", device="cpu").predict(observations, deterministic=True)
    expected, _ = load_policy(path).predict(observations, deterministic=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
