"""The schema of a dataset file: the tables that hold a graph, and the roles of their columns."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.yaml_loader import read_yaml


def _coerce_to_string(value: Any) -> Any:
    return str(value).strip() if isinstance(value, str | int | float) else value


def _coerce_to_string_or_false(value: Any) -> Any:
    return value if value is False else _coerce_to_string(value)


def _coerce_to_list(value: Any) -> Any:
    return [item for item in value if item is not None] if isinstance(value, list) else [value]


def _coerce_to_lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


_String = Annotated[str, BeforeValidator(_coerce_to_string)]
_StringOrFalse = Annotated[str | Literal[False], BeforeValidator(_coerce_to_string_or_false)]
_StringList = Annotated[list[_String], BeforeValidator(_coerce_to_list)]
_LOWERCASE = BeforeValidator(_coerce_to_lowercase)


class DatasetSchema(BaseModel):
    """The keys of a dataset file, as documented in docs/data.md."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    nodes: _String
    edges: _String
    sensitive: _String
    id: _StringOrFalse | None = None
    label: _String | None = None
    split: _String | None = None
    text: _String | None = None
    drop: _StringList = []
    keep: _StringList = []
    categorical: _StringList = []
    positive: _String | None = None
    classes: _StringList | None = None
    unlabelled: _StringList | None = None
    groups: _StringList | None = None
    ungrouped: _StringList | None = None
    sensitive_is_feature: bool = False
    scale: Annotated[Literal["standard", "none"], _LOWERCASE] = "standard"
    fill: Annotated[Literal["mean", "zero"] | None, _LOWERCASE] = None
    decimal: Literal[".", ","] | None = None
    ends: _StringList | None = Field(default=None, min_length=2, max_length=2)
    weight: _StringOrFalse | None = None
    encoding: _String = "UTF-8"
    nodes_sheet: _String | None = None
    edges_sheet: _String | None = None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("expected a text encoding such as cp1252 or utf-16") from None
        return encoding

    @model_validator(mode="after")
    def _validate_label_keys(self) -> Self:
        if self.label is None and (self.positive or self.unlabelled or self.classes):
            raise ValueError(
                "positive, classes and unlabelled need the key label. Set it to a column name."
            )
        return self

    @property
    def column_references(self) -> list[tuple[str, str]]:
        """The (key, column name) pairs that refer to the node table."""
        keys = ("id", "label", "sensitive", "split", "text")
        references = [(key, getattr(self, key)) for key in keys]
        for key in ("drop", "keep", "categorical"):
            references += [(key, name) for name in getattr(self, key)]
        return [(key, name) for key, name in references if isinstance(name, str)]


def read_schema(path: Path) -> DatasetSchema:
    """Read the dataset file at `path`.

    Raises:
        InputError: The file is not a YAML mapping, or a key is unknown, missing or invalid.
    """
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(
            f"{path} is not a dataset file. Write a YAML file with the keys nodes, edges, "
            "label and sensitive, and pass its path."
        )
    values = {str(key).strip().lower(): value for key, value in content.items()}
    if len(values) < len(content):
        raise InputError(f"{path} has two keys that differ only in letter case. Remove one.")
    # A null value selects the default. Unknown keys are kept so that validation reports them.
    values = {
        key: value
        for key, value in values.items()
        if value is not None or key not in DatasetSchema.model_fields
    }
    try:
        return DatasetSchema.model_validate(values)
    except ValidationError as error:
        messages = (f"{path}: {_format_error(details)}" for details in error.errors())
        raise InputError("\n".join(messages)) from None


def _format_error(details: Any) -> str:
    if not details["loc"]:
        return str(details["ctx"]["error"])
    key = details["loc"][0]
    if details["type"] == "extra_forbidden":
        return (
            f"{key} is not a key of a dataset file. {suggest_name(key, DatasetSchema.model_fields)}"
        )
    if details["type"] == "missing":
        return f"the key {key} is required."
    # Collections are not printed: YAML aliases can expand a small file into a huge list.
    value = details["input"]
    summary = f"this {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
    return f"{key}: {summary} is not valid. {details['msg']}."
