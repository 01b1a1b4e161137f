"""Convert a callable's keyword arguments to `Params`, so that spaces can validate them."""

import inspect
import math
from annotationlib import Format
from collections.abc import Collection, Mapping
from inspect import Parameter
from typing import Any, ClassVar, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError, create_model

from ray_fair.core.errors import InputError
from ray_fair.core.registry import Params, Scalar


def get_unevaluated_signature(target: Any) -> inspect.Signature:
    """Return the signature of `target`, even if an annotation uses an undefined name."""
    return inspect.signature(target, annotation_format=Format.FORWARDREF)


class MethodSignature:
    """The signature of a user's class or function.

    Attributes:
        parameters: The parameters that can be passed by keyword, by name.
        has_var_keyword: Whether it takes `**kwargs`.
    """

    def __init__(self, target: Any) -> None:
        try:
            parameters = inspect.signature(target, eval_str=True).parameters.values()
        except NameError:
            parameters = get_unevaluated_signature(target).parameters.values()
        keyword_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        self.parameters = {p.name: p for p in parameters if p.kind in keyword_kinds}
        self.has_var_keyword = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)

    def remove_named_fields(self, trainer: type[Params], names: Collection[str]) -> type[Params]:
        """Return `trainer` with each of `names` that the callable takes fixed at its default."""
        fields: dict[str, Any] = {
            name: (ClassVar[Any], trainer.model_fields[name].default)
            for name in map(str.casefold, self.parameters)
            if name in names
        }
        return create_model(trainer.__name__, __base__=trainer, **fields) if fields else trainer

    def create_params_type(self, trainer: type[Params], supplied: Collection[str]) -> type[Params]:
        """Return a subclass of `trainer` with a field for each parameter that is not `supplied`.

        Raises:
            InputError: If two names differ only in letter case.
        """
        fields: dict[str, Any] = {}
        name_by_key = {name: name for name in trainer.model_fields}
        for name, parameter in self.parameters.items():
            if name in supplied or name in trainer.model_fields:
                continue
            if (other := name_by_key.setdefault(name.casefold(), name)) != name:
                raise InputError(f"{other} and {name} map to the same key. Rename {name}.")
            field_type, default = _infer_type_and_default(parameter)
            # Keys are case-insensitive. The prefix avoids collisions with pydantic's attributes.
            field = Field(default, alias=name.casefold(), serialization_alias=name)
            fields[f"own_{name}"] = field_type, field
        options = {"extra": "allow" if self.has_var_keyword else "forbid"}
        return create_model("OwnParams", __base__=trainer, __cls_kwargs__=options, **fields)

    def select_keywords(
        self, values: Mapping[str, Scalar], trainer: type[Params]
    ) -> dict[str, Scalar]:
        """Return the `values` to pass. An unset parameter with a non-scalar default is omitted."""
        return {
            name: value
            for name, value in values.items()
            if (
                value is not None or _is_representable(self.parameters[name].default)
                if name in self.parameters
                else name not in trainer.model_fields
            )
        }


def _is_representable(default: Any) -> bool:
    """Return whether a space could contain the value `default`."""
    if isinstance(default, float):
        return math.isfinite(default)
    return default is Parameter.empty or isinstance(default, Scalar)


def _infer_type_and_default(parameter: Parameter) -> tuple[Any, Any]:
    field_type, default = parameter.annotation, parameter.default
    # An int default does not imply the type int: `dropout=0` is as common as `layers=2`.
    if field_type is Parameter.empty and type(default) in (float, bool):
        field_type = type(default)
    members = get_args(field_type) or (field_type,)
    if get_origin(field_type) is not Literal and not all(m in get_args(Scalar) for m in members):
        field_type = Any
    if default is Parameter.empty:
        return field_type, ...
    default = default if _is_representable(default) else None
    try:
        return field_type, TypeAdapter(field_type).validate_python(default, strict=True)
    except ValidationError:
        return (field_type | None if default is None else Any), default
