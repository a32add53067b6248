import numpy as np
import pytest

from tests.helpers import create_config, create_trainer


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_has_finite_parameters_detects_one_non_finite_weight(value):
    trainer = create_trainer(create_config(net_arch=[4]))
    assert trainer.has_finite_parameters()
    trainer.get_parameters()["value_net.bias"][0] = value
    assert not trainer.has_finite_parameters()
