"""The stored form of `RunConfig`."""

from mountaincar_ppo.config.run_config import RunConfig
from tests.helpers import create_config


def test_aliased_fields_round_trip_under_stored_keys():
    config = create_config(gamma=0.5).model_copy(update={"max_eval_fraction": 0.25})
    stored = config.model_dump(mode="json") | {"settings": config.settings.to_dict(config.algo)}
    assert (stored["preset_had"], stored["eval_share"]) == ({"gamma": 0.99}, 0.25)
    assert RunConfig.model_validate(stored) == config
    assert RunConfig.model_validate(dict(config)) == config
