"""The `list` command."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.registry import Method, Params
from ray_fair.spaces.includes import list_shipped_spaces
from ray_fair.spaces.keys import CATALOGS, Resources, Settings
from ray_fair.spaces.space import read_space_description

_DATASET_DEFAULTS_NOTE = (
    "Some defaults depend on the dataset; each run records the values that it used."
)

type _ParameterRow = tuple[str, str, str]
"""A key, its default value and its description."""


def print_listing(arguments: Namespace) -> None:
    """Print the entries of `arguments.kind` with their parameters, or the names of every kind."""
    kinds = ["spaces", *(f"{key}s" for key in CATALOGS)]
    if arguments.kind is None:
        sections = ([kind, *_format_entries(kind, detailed=False)] for kind in kinds)
        print("\n\n".join("\n".join(lines) for lines in sections))
    elif arguments.kind == "keys":
        print(format_key_reference(), end="")
    elif arguments.kind in kinds:
        print("\n".join(_format_entries(arguments.kind, detailed=True)))
    else:
        hint = suggest_name(arguments.kind, [*kinds, "keys"])
        raise InputError(f"Unknown kind {arguments.kind!r}. {hint}")


def format_key_reference() -> str:
    """Return the reference of every key as a Markdown page."""
    lines = [
        "# Keys",
        "",
        "`ray-fair list keys` generates this page. [Spaces](spaces.md) says how to set a key.",
        "",
        "## For any run",
        *_format_table([*_list_parameters("", Settings), *_list_parameters("", Resources)]),
    ]
    for key, catalog in CATALOGS.items():
        lines += ["", f"## {key}"]
        first_method_names: dict[type[Params], str] = {}
        for name, method in catalog.items():
            lines += ["", f"### {key}: {name}", "", f"{_format_summary(method)}."]
            rows = _list_parameters(f"{key}.", method.params)
            if not rows:
                continue
            first_name = first_method_names.setdefault(method.params, name)
            if first_name != name:
                lines.append(f"It has the keys of `{first_name}`.")
                continue
            if method.defaults:
                lines.append(_DATASET_DEFAULTS_NOTE)
            lines += _format_table(rows)
    return "\n".join(lines) + "\n"


def _format_entries(kind: str, *, detailed: bool) -> Iterator[str]:
    indent = "" if detailed else "  "
    if kind == "spaces":
        for name, path in list_shipped_spaces().items():
            yield f"{indent}{name:<21} {read_space_description(path)}"
        return
    key = kind.removesuffix("s")
    for name, method in CATALOGS[key].items():
        yield f"{indent}{name:<21} {_format_summary(method)}"
        if detailed:
            for parameter, default, description in _list_parameters(f"{key}.", method.params):
                yield f"    {f'{parameter}={default}':<32} {description}"
            if method.defaults:
                yield f"    {_DATASET_DEFAULTS_NOTE}"


def _format_summary(method: Method) -> str:
    return f"{method.summary} [reconstruction]" if method.is_reconstruction else method.summary


def _list_parameters(prefix: str, params_type: type[Params]) -> list[_ParameterRow]:
    rows = []
    for name, field in params_type.model_fields.items():
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        description = " ".join((field.description or "").split())
        rows.append((prefix + (field.alias or name), default, description))
    return rows


def _format_table(rows: Sequence[_ParameterRow]) -> list[str]:
    body = [f"| `{key}` | `{default}` | {description} |" for key, default, description in rows]
    return ["", "| key | default | meaning |", "| --- | --- | --- |", *body]
