"""Preset lookup, and the bundled presets."""

import pytest

from mountaincar_ppo import InputError
from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.presets import BUNDLED_PRESETS, Presets
from mountaincar_ppo.config.yaml_io import read_yaml
from tests.config.helpers import VALID_YAML, load_settings
from tests.helpers import MOUNTAIN_CAR, create_config, get_probe_env_id


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_YAML.replace("Continuous", "Continous"), f"did you mean '{MOUNTAIN_CAR}'"),
        (VALID_YAML.replace(MOUNTAIN_CAR, MOUNTAIN_CAR.upper()), f"did you mean '{MOUNTAIN_CAR}'"),
        (VALID_YAML.replace("default", "defualt"), "did you mean 'defualt'"),
        (f"{MOUNTAIN_CAR}:\n  gamma: 0.9", "under a preset name"),
        ("gamma: 0.9", "under an environment"),
        ("", "should be a mapping"),
    ],
    ids=["misspelled-env", "uppercase-env", "misspelled-preset", "no-preset", "no-env", "empty"],
)
def test_invalid_file_structure_error_names_cause(content, message):
    with pytest.raises(InputError, match=message):
        load_settings(content)


def test_python_settings_file_is_rejected(tmp_path):
    path = tmp_path / "ppo.py"
    path.write_text("hyperparams = {'Pendulum-v1': dict(gamma=0.9)}")
    with pytest.raises(InputError, match="Python settings files are not supported"):
        Presets(MOUNTAIN_CAR, path)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("default", {"normalize": True}),
        ("listing", {"timeout_is_terminal": True, "store_clipped_actions": True}),
    ],
)
def test_preset_differs_from_article_as_documented(preset, expected):
    presets = Presets(MOUNTAIN_CAR)
    article = presets.get_settings("article", "ppo")
    assert dict(set(presets.get_settings(preset, "ppo")) - set(article)) == expected


def test_total_steps_rounds_up_to_full_rollouts():
    assert Presets(MOUNTAIN_CAR).get_settings("article", "ppo").total_steps == 49 * 2048


@pytest.mark.parametrize(("env", "presets"), read_yaml(BUNDLED_PRESETS).items())
def test_bundled_presets_are_valid_for_all_algorithms(env, presets):
    if env.startswith(("LunarLander", "BipedalWalker")):
        pytest.importorskip("Box2D")
    assert "default" in presets
    for preset in presets:
        for algo in ALGORITHMS:
            assert create_config(algo, preset, env).settings.max_episode_steps


def test_algorithm_section_overrides_preset():
    content = VALID_YAML + "    gamma: 0.5\n    trpo: {gamma: 0.7}"
    assert load_settings(content, "ppo").gamma == 0.5
    assert load_settings(content, "trpo").gamma == 0.7


def test_hyperparams_override_algorithm_section():
    assert create_config("trpo", gamma=0.25).settings.gamma == 0.25


def test_unlisted_env_has_no_step_penalty_and_registered_time_limit():
    settings = create_config(env=get_probe_env_id("Raises")).settings
    assert (settings.step_penalty, settings.max_episode_steps, settings.normalize) == (0, 10, True)
