"""The naming of variants, and the validation of sweep arguments."""

import pytest

from mountaincar_ppo import (
    InputError,
    train,
)
from mountaincar_ppo.runs.discovery import format_variant_directory
from tests.helpers import (
    SMALL_SETTINGS,
    create_config,
)


def test_variant_name_lists_overrides():
    config = create_config(preset="article", normalize=True, net_arch=[32, 32], gamma=0.99)
    assert config.variant == "article normalize:true net_arch:[32,32]"
    assert format_variant_directory(config) == "article+normalize=true+net_arch=32_32"
    assert format_variant_directory(create_config()) == "default"


def test_long_variant_directory_names_are_truncated_and_unique():
    overrides = SMALL_SETTINGS | {"vf_coef": 1 / 3, "gamma": 1 / 3}
    first, second = (
        format_variant_directory(create_config(**overrides, ent_coef=value)) for value in (1, 2)
    )
    assert first != second
    assert len(first) == 120


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"sweep": {}}, "needs settings"),
        ({"sweep": {"gamma": []}}, "gamma: has no values"),
        ({"sweep": {"gamma": 0.9}}, "list of values"),
        ({"sweep": {"gama": [1]}}, "did you mean 'gamma'"),
        ({"sweep": {"gamma": "0.9,,1"}}, "--sweep gamma"),
        ({"sweep": {"ent_coef": "0,01"}}, "decimal"),
        ({"sweep": {"learning_rate": "3e-4,0.0003"}}, "repeats the variant default"),
        ({"sweep": {"gamma": [1, 0]}, "hyperparams": {"gamma": 1}}, "given twice"),
        ({"sweep": {"gamma": "0..1"}}, "needs --optimize"),
        ({"sweep": {"n_epochs": range(1, 999), "n_steps": range(2, 10**12)}}, "variants; one"),
        ({"sweep": {"gamma": "1..0"}, "optimize": True}, "low..high"),
        ({"sweep": {"gamma": "0..2"}, "optimize": True}, "less than or equal to 1"),
        ({"sweep": {"gamma": "0..1"}, "optimize": True, "n_trials": 0}, "n_trials"),
        ({"sweep": {"gamma": "0..1"}, "optimize": True, "algo": ["ppo", "trpo"]}, "one algorithm"),
        ({"sweep": {"env_kwargs": "{},{goal_velocity: 1}"}, "optimize": True}, "changes the task"),
        ({"optimize": True, "n_trials": 1000}, "10,040 runs"),
        ({"n_trials": 5}, "needs --optimize"),
    ],
)
def test_invalid_sweep_is_rejected_before_creating_log_directory(
    tmp_path, options, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        train(log_folder=tmp_path / "logs", **options)
    assert not (tmp_path / "logs").exists()
