"""YAML parsing and serialization, with limits on size and depth.

The dialect is YAML 1.2, in which `3e-4` is a float, plus the YAML 1.1 booleans that RL Zoo accepts:
`yes`, `no`, `on` and `off`.
"""

import io
import re
import unicodedata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from mountaincar_ppo.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 64
MAX_VALUES = 200_000
YAML11_BOOLEAN = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
BOOLEAN_TAG, STRING_TAG = "tag:yaml.org,2002:bool", "tag:yaml.org,2002:str"


class _Yaml11BooleanResolver(VersionedResolver):
    """Resolves unquoted YAML 1.1 booleans, which also makes the emitter quote such strings."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_unquoted = kind is ScalarNode and implicit[0]
        if is_unquoted and YAML11_BOOLEAN.fullmatch(value):
            return Tag(suffix=BOOLEAN_TAG)
        return super().resolve(kind, value, implicit)


def read_yaml(path: Path, yaml11_booleans: bool = True) -> Any:
    """Read a YAML file with `parse_yaml`.

    :raises InputError: If the file is unreadable or invalid. The message starts with `path`.
    """
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MAX_BYTES + 1), yaml11_booleans)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_yaml(source: bytes | str, yaml11_booleans: bool = True) -> Any:
    """Parse one YAML document.

    :param source: The document.
    :param yaml11_booleans: Whether unquoted `yes`, `no`, `on` and `off` are booleans.
    :return: The value, or None if the document is empty.
    :raises InputError: If the document is invalid, has a duplicate key, or exceeds a limit.
    """
    if len(source) > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES // 1024} KiB")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    if yaml11_booleans:
        yaml.Resolver = _Yaml11BooleanResolver
    try:
        root = yaml.compose(source)
        if root is None:
            return None
        _check_document(root)
        return yaml.constructor.construct_document(root)
    except ReaderError as error:
        raise InputError(f"not UTF-8 text at position {error.position}; save it as UTF-8") from None
    except MaxDepthExceededError:
        raise InputError(f"nested beyond the limit of {MAX_DEPTH} levels") from None
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            _describe_confusable_character(source) or f"{line}{error.problem}"
        ) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise InputError(str(error)) from None  # ruamel raises built-in errors for `!!int x`.


def dump_yaml(values: dict[str, Any]) -> str:
    """Serialize `values` in block style and in insertion order, without aliases."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Yaml11BooleanResolver
    yaml.default_flow_style = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(values, text)
    # YAML 1.1, and so PyYAML, reads 1e-08 as a string.
    return re.sub(r"(?m)([:-] -?\d+)(e[-+]\d+)$", r"\1.0\2", text.getvalue())


def _describe_confusable_character(source: bytes | str) -> str | None:
    """Describe the first tab or Unicode look-alike, which the parser reports at the wrong line."""
    text = source if isinstance(source, str) else source.decode(errors="replace")
    for line_number, line in enumerate(text.splitlines(), start=1):
        if match := re.search("[\t\xa0\u3000：，]", line.partition("#")[0]):
            name = unicodedata.name(match[0], "tab").lower()
            return f"line {line_number}: replace the {name} with an ASCII space, colon or comma"
    return None


def _check_document(root: Node) -> None:
    """Check the keys, and the depth and size that the document has with its aliases expanded."""
    pending = [(root, 0)]
    n_values = 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ScalarNode):
            continue
        children = node.value
        if isinstance(node, MappingNode):
            _check_keys(node)
            children = [child for pair in node.value for child in pair]
        n_values += len(children)
        if depth > MAX_DEPTH or n_values > MAX_VALUES:
            raise InputError(
                f"with its aliases expanded, it exceeds the limit of {MAX_DEPTH} levels"
                f" or {MAX_VALUES:,} values"
            )
        pending += [(child, depth + 1) for child in children]


def _check_keys(mapping: MappingNode) -> None:
    """Reject non-scalar keys and duplicates, which ruamel misses in a mapping with a `<<` merge."""
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, ScalarNode):
            raise InputError(f"line {key.start_mark.line + 1}: a key should be a scalar")
        if key.value in seen:
            raise InputError(f"line {key.start_mark.line + 1}: duplicate key {key.value!r}")
        seen.add(key.value)
        if YAML11_BOOLEAN.fullmatch(key.value):  # The key in `on: 1` stays a string.
            key.tag = STRING_TAG
