"""The YAML dialect, encodings and syntax errors."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mountaincar_ppo import InputError
from mountaincar_ppo.config.argument_parsers import parse_env_kwargs
from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.config.yaml_io import dump_yaml, parse_yaml
from tests.config.helpers import VALID_SETTINGS, VALID_YAML, load_settings
from tests.helpers import MOUNTAIN_CAR

YAML_TOKENS = [
    *"[]{}:,-?&*!|>'\"#\n\t 019.e_a",
    *("!!int ", "!!set ", "!!binary ", "<<", "2027-13-01", "1e999"),
]
RANDOM_YAML = st.lists(st.sampled_from(YAML_TOKENS), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        *(("0.0003", text) for text in ("3e-4", "3E-4", "!!float 3e-4", "'3e-4'", ".0003")),
        *(("100000", text) for text in ("1e5", "100_000", "!!float 1e5", "100000.0", '"1e5"')),
        *(("true", text) for text in ("True", "TRUE", "yes", "on")),
    ],
)
def test_equivalent_scalars_give_equal_settings(original, replacement):
    assert load_settings(VALID_YAML.replace(original, replacement)) == VALID_SETTINGS


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(VALID_YAML.replace("\n", "\r\n"), id="crlf"),
        pytest.param(VALID_YAML.encode("utf-8-sig"), id="bom"),
        pytest.param(VALID_YAML.encode("utf-16"), id="utf-16"),
        pytest.param("# 超参数\n" + VALID_YAML.replace("true", "true  # 归一化"), id="comments"),
        pytest.param("---\n" + VALID_YAML.rstrip(), id="document-marker"),
    ],
)
def test_equivalent_encodings_give_equal_settings(content):
    assert load_settings(content) == VALID_SETTINGS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_YAML + "    normalize: no", "line 6: duplicate key 'normalize'"),
        (VALID_YAML + "    <<: {gamma: 1}\n    normalize: no", "duplicate key 'normalize'"),
        (VALID_YAML + "\tgamma: 1", "line 6: replace the tab"),
        (VALID_YAML.replace("rate: ", "rate:\xa0"), "line 3: replace the no-break space"),
        (VALID_YAML.replace("steps: ", "steps："), "line 4: replace the fullwidth colon"),
        (VALID_YAML.replace("0.0003", "!!python/object/apply:os.getcwd []"), "line 3"),
        (("# 超参数\n" + VALID_YAML).encode("gbk"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_invalid_yaml_error_names_cause(content, message):
    with pytest.raises(InputError, match=message):
        load_settings(content)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("no", False), ("Off", False), ("YES", True), ("on", True), ("'no'", "no"), ("n", "n")],
)
def test_yaml11_booleans_are_resolved_only_in_unquoted_values(text, expected):
    env_kwargs = load_settings(VALID_YAML + f"    env_kwargs: {{on: {text}}}").env_kwargs
    assert env_kwargs == {"on": expected}
    assert parse_env_kwargs([f"on:{text}"]) == env_kwargs
    assert parse_yaml(dump_yaml(dict(env_kwargs))) == env_kwargs
    assert parse_yaml(format_value(env_kwargs)) == env_kwargs


@settings(max_examples=400)
@given(key=st.sampled_from([*Settings.model_fields, "trpo", "<<"]), value=RANDOM_YAML)
def test_random_value_round_trips_or_raises_input_error(key, value):
    with suppress(InputError):
        loaded = load_settings(f"{MOUNTAIN_CAR}:\n  default:\n    {key}: {value}")
        assert Settings(**loaded.to_dict("ppo")) == loaded


@given(
    index=st.integers(0, len(VALID_YAML)),
    insertion=st.binary(max_size=20) | RANDOM_YAML.map(str.encode),
)
def test_random_bytes_load_or_raise_input_error(index, insertion):
    content = VALID_YAML.encode()
    with suppress(InputError):
        assert isinstance(load_settings(content[:index] + insertion + content[index:]), Settings)
