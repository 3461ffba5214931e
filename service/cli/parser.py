"""Builds a command's argparse parser from the pydantic model of its arguments.

The field `max_side` becomes the option `--max-side`, with the field's description as its help text. A `bool` field is
a flag, a `list` field is a repeatable option, and a field with no default is required. A field whose type is another
model contributes that model's fields.
argparse only collects strings: the models convert and validate them, and supply the defaults.
"""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from crispseg.service.errors import Location, UsageError, format_validation_errors

# The string fields that hold a comma-separated list.
_COMMA_SEPARATED_FIELDS = ("classes",)


class CommandArguments(BaseModel):
    """The base of every command's arguments."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True, kw_only=True)
class Cli:
    """Changes how a field appears on the command line, as in `Annotated[Path, Cli(positional=True)]`.

    Attributes:
        name: the option's name, where the field can't have it, as pydantic reserves `json`.
        positional: whether the field is a positional argument. A `list` field then takes one or more values.
        metavar: the placeholder for the value in the help text.
        exclusive: whether the field is one of a model's alternatives, of which exactly one must be given.
        include: for a field whose type is a model, the fields that become options; by default, all of them.
    """

    name: str | None = None
    positional: bool = False
    metavar: str = "VALUE"
    exclusive: bool = False
    include: Sequence[str] | None = None


class _JoinWithCommas(Action):
    """Reads `--classes a --classes b` as `--classes a,b`. By default, argparse would silently drop `a`."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        previous_value = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, value if previous_value is None else f"{previous_value},{value}")


def add_arguments(parser: ArgumentParser, model: type[BaseModel], include: Sequence[str] | None = None) -> None:
    """Add an argument to `parser` for each field of `model`, or only for those named in `include`."""
    exclusive_group = None
    for name in include or model.model_fields:
        field = model.model_fields[name]
        style = _get_style(field)
        flag = _get_flag(name, field)
        if nested_model := _get_nested_model(field):
            add_arguments(parser, nested_model, style.include)
        elif style.positional:
            value_count = "+" if get_origin(field.annotation) is list else None
            parser.add_argument(name, nargs=value_count, help=_format_help(field))
        elif style.exclusive:
            exclusive_group = exclusive_group or parser.add_mutually_exclusive_group(required=True)
            exclusive_group.add_argument(flag, dest=name, **_get_option_keywords(name, field))
        else:
            parser.add_argument(flag, dest=name, **_get_option_keywords(name, field))


def build_arguments[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], include: Sequence[str] | None = None
) -> Model:
    """Return `model`, built from the `values` that a parser from `add_arguments` has collected.

    Raises:
        UsageError: if a value is invalid. The message names its option or its environment variable.
    """
    field_values = {}
    for name in include or model.model_fields:
        field = model.model_fields[name]
        if nested_model := _get_nested_model(field):
            field_values[name] = build_arguments(nested_model, values, _get_style(field).include)
        elif name in values:
            field_values[name] = values[name]
    try:
        return model(**field_values)
    except ValidationError as error:
        format_location = partial(_format_source, model, field_values)
        raise UsageError(format_validation_errors(error.errors(), format_location)) from None


def _format_source(model: type[BaseModel], given_values: Mapping[str, Any], location: Location) -> str:
    """Return the option, positional argument or environment variable that set the field at `location`."""
    name = str(location[0])
    field = model.model_fields[name]
    variable_prefix = model.model_config.get("env_prefix")
    if variable_prefix and name not in given_values:
        return f"{variable_prefix}{name}".upper()
    return name if _get_style(field).positional else _get_flag(name, field)


def _get_flag(name: str, field: FieldInfo) -> str:
    return "--" + (_get_style(field).name or name).replace("_", "-")


def _get_style(field: FieldInfo) -> Cli:
    return next((item for item in field.metadata if isinstance(item, Cli)), Cli())


def _get_nested_model(field: FieldInfo) -> type[BaseModel] | None:
    if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
        return field.annotation
    return None


def _get_option_keywords(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` for an option."""
    # With SUPPRESS, an omitted option is left to the model, which may read it from the environment.
    keywords: dict[str, Any] = {"default": SUPPRESS, "help": _format_help(field)}
    if field.annotation is bool:
        return {**keywords, "action": "store_true"}
    if get_origin(field.annotation) is list:
        keywords["action"] = "append"
    elif name in _COMMA_SEPARATED_FIELDS:
        keywords["action"] = _JoinWithCommas
    metavar = _get_style(field).metavar
    if get_origin(field.annotation) is Literal:
        metavar = "{" + ",".join(get_args(field.annotation)) + "}"
    return {**keywords, "metavar": metavar, "required": field.is_required()}


def _format_help(field: FieldInfo) -> str:
    text = field.description or ""
    if not field.is_required() and field.default not in (None, []) and field.annotation is not bool:
        default = ", ".join(map(str, field.default)) if isinstance(field.default, list) else field.default
        text += f" (default: {default})"
    return text.replace("%", "%%")  # argparse applies %-formatting to help texts
