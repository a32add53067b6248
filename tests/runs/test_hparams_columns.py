from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import metadata

from mountaincar_ppo.runs.tensorboard import encode_hparams_event
from tests.helpers import (
    create_config,
)


def test_hparams_stay_numeric_with_schedule_or_missing_value():
    event = Event.FromString(
        encode_hparams_event(create_config(learning_rate="lin_0.5"), {})[12:-4]
    )
    content = event.summary.value[0].metadata.plugin_data.content
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["learning_rate"].number_value == 0.5
    assert hparams["learning_rate_falls"].string_value == "true"
    assert "target_kl" not in hparams
