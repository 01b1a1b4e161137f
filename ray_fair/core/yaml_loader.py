"""Parse users' YAML 1.2, with size limits: spaces, dataset files and `--set` values."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import Reader
from ruamel.yaml.resolver import VersionedResolver

from ray_fair.core.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_NODE_COUNT = 500_000
"""The limit on the number of nodes after every alias is expanded."""

_NUMBER = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_KEYWORDS = {"true", "false", "null", "~", "", "<<"}
_STRUCTURAL_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)


class _Resolver(VersionedResolver):
    """Keeps dates and scalars such as `2020_01` or `0x1f` as strings, since they may be labels."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and value.lower() not in _KEYWORDS and not _NUMBER.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


def parse_number(text: str) -> str | float:
    """Return `text` as a float if it is a decimal number, and otherwise unchanged."""
    return float(text) if _NUMBER.fullmatch(text.strip()) else text


def parse_yaml(content: str | bytes, origin: str) -> Any:
    """Parse one YAML document.

    Raises:
        InputError: If `content` is invalid or exceeds a limit. The message starts with `origin`.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth = _Resolver, MAX_DEPTH
    try:
        text = Reader(content).buffer.removesuffix("\0")
        # Text pasted from a web page has no-break spaces where YAML needs ordinary ones.
        text = _STRUCTURAL_SPACES.sub(lambda match: match[0].replace("\xa0", " "), text)
        if (root := yaml.compose(text)) is None:
            return None
        _validate_and_count_nodes(root, {})
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        if isinstance(error, MaxDepthExceededError):
            problem = f"it is nested more than {MAX_DEPTH} deep"
        elif "character '\\t'" in problem:
            problem += ". Indent with spaces, not tabs"
        raise InputError(f"{origin}{line}: {problem}.") from None
    except (YAMLError, AssertionError, LookupError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{origin} cannot be read as YAML: {reason}") from None


def read_yaml(path: Path) -> Any:
    """Parse the file at `path` with `parse_yaml`. An unreadable file raises `InputError` too."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a YAML file.")
        return parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _validate_and_count_nodes(node: Node, node_count_by_id: dict[int, int]) -> int:
    """Check `MAX_NODE_COUNT` and the keys below `node`, and return its number of expanded nodes."""
    if id(node) in node_count_by_id:
        return node_count_by_id[id(node)]
    if isinstance(node, ScalarNode):
        # JSON escapes a character such as an emoji as a surrogate pair.
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return 1
    # An alias inside its own anchor finds this count.
    node_count_by_id[id(node)] = MAX_NODE_COUNT
    children = node.value
    if isinstance(node, MappingNode):
        children = [child for pair in node.value for child in pair]
    node_count = node_count_by_id[id(node)] = 1 + sum(
        _validate_and_count_nodes(child, node_count_by_id) for child in children
    )
    if node_count > MAX_NODE_COUNT:
        problem = f"with its aliases expanded it has over {MAX_NODE_COUNT:,} values"
        raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    if isinstance(node, MappingNode):
        _check_unique_keys(node)
    return node_count


def _check_unique_keys(node: MappingNode) -> None:
    """Reject duplicate keys in `node`, which ruamel.yaml allows if there is a merge key."""
    seen_keys = set()
    for key, _ in node.value:
        if not isinstance(key, ScalarNode):
            raise MarkedYAMLError(problem="a key must be a scalar", problem_mark=key.start_mark)
        if key.value in seen_keys:
            problem = f"{key.value} is given twice"
            raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen_keys.add(key.value)
