"""Invalid command-line values. The module's doctests cover valid ones."""

import pytest

from mountaincar_ppo import InputError
from mountaincar_ppo.config.argument_parsers import parse_overrides, parse_seeds


@pytest.mark.parametrize("argument", ["-1", "5-3", "x", "1.5", "0-99999999", "4294967296"])
def test_parse_seeds_rejects_invalid_argument(argument):
    with pytest.raises(InputError, match=argument):
        parse_seeds([argument])


@pytest.mark.parametrize(
    "pairs", [["gamma"], ["gamma=0.9"], ["gamma:1", "gamma:0"], ["net_arch:[1,"]]
)
def test_parse_overrides_rejects_invalid_pairs(pairs):
    with pytest.raises(InputError, match=r"gamma|net_arch"):
        parse_overrides(pairs)
