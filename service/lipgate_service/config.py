"""Reads a TOML file into typed settings, with error messages that suggest the fix."""

import math
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from lipgate_errors import InputError
from lipgate_service.text_files import read_small_text_file

type _Schema = dict[str, Any]  # the `msgspec.inspect` type of each setting, by dotted name

_MAX_HINTED_LINE_CHARS = 1000  # bounds regular expression backtracking
_SYNTAX_HINTS = {  # the first pattern that matches the invalid line selects the hint
    r"[^\S \t\r]|[\u200b\ufeff]": "it holds an invisible character, such as a no-break space; type the line again",
    r"=[\s\[]*[“”„‘’]|^[^“]*”\s*$": 'write straight quotes ("), not curly ones',
    r"=\s*[-+]?\d+,\d": "write a decimal point, as in 0.5, or put a list in [brackets]",
    r'=\s*".*\\': "put text that holds backslashes in 'single quotes'",
    r"(?i)=\s*(?!(?-i:true|false))(true|false|yes|no|on|off)\s*(#|$)": "write true or false, in lower case",
    r"=\s*(?!true|false)([^\s\"'\[{\d+-]|\d+[^\d\s.#_]|\d+\.\d+\.)": "put text in quotes, and give numbers no unit",
    r"^(?!\s*\[)[^=]+$": "write name = value, and begin any other line with #",
}
_TYPE_HINTS = {  # the first pattern that matches msgspec's message selects the hint
    r"Expected array, got table$": "write [[{setting_path}]], since there may be several",
    r"Expected array, got": 'write a list, such as [1, 2] or ["a"]',
    r"Expected (float|int), got (str|date|time)": "write a plain number, such as 90 or 0.5, with no quotes or unit",
    r"Expected str, got": "put it in quotes",
    r"Expected bool, got": "write true or false",
}


class SettingsSection(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """The base class of every section. Raise `InputError` in `__post_init__` to reject a combination of values."""


def load_settings[SettingsT: SettingsSection](path: Path, settings_type: type[SettingsT]) -> SettingsT:
    """Read the file at `path`, as `parse_settings` does."""
    try:
        text = read_small_text_file(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return parse_settings(text, path, settings_type)


def parse_settings[SettingsT: SettingsSection](text: str, path: Path, settings_type: type[SettingsT]) -> SettingsT:
    """Parse `text`, the content of `path`, or raise `InputError`.

    A `Path` value in the file is relative to the directory of `path`. A default `Path` is left unchanged.
    """

    def resolve_path(expected_type: type, value: object) -> Path:
        if expected_type is not Path or not isinstance(value, str):
            raise TypeError("Expected a path in quotes")
        return path.absolute().parent / os.path.expanduser(value)

    schema = _flatten_schema(msgspec.inspect.type_info(settings_type))
    try:
        document = _normalise_value(msgspec.toml.decode(text), schema)
        return msgspec.convert(document, settings_type, dec_hook=resolve_path)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {_explain_validation_error(str(error), schema)}") from None
    except (ValueError, RecursionError) as error:  # msgspec.DecodeError, or an integer with too many digits
        raise InputError(f"{path} is not valid TOML: {error}{_get_syntax_hint(str(error), text)}") from None


def _normalise_value(value: Any, schema: _Schema, setting_path: str = "") -> Any:
    """Convert known setting names and enumerated values to lower case, and reject non-finite numbers."""
    if isinstance(value, list):
        return [_normalise_value(item, schema, setting_path) for item in value]
    if isinstance(value, dict):
        table = {}
        for name, child in value.items():
            child_path = _join_setting_path(setting_path, name.lower())
            if child_path in schema and name.lower() in table:
                raise msgspec.ValidationError(f"{child_path} is set twice")
            table[name.lower() if child_path in schema else name] = _normalise_value(child, schema, child_path)
        return table
    if isinstance(value, float) and not math.isfinite(value):
        raise msgspec.ValidationError(f"{setting_path} must be a finite number")
    if isinstance(value, str) and value.lower() in _get_choices(schema.get(setting_path)):
        return value.lower()
    return value


def _get_syntax_hint(message: str, text: str) -> str:
    """Return a suffix with the likely cause of a syntax error. It omits the line, which may contain a password."""
    if message.startswith("Cannot overwrite"):
        return "; this is set twice"
    line_match = re.search(r"at line (\d+)", message)
    line_index = int(line_match[1]) - 1 if line_match else -1
    line = text.split("\n")[line_index][:_MAX_HINTED_LINE_CHARS]
    return next((f"; {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line)), "")


def _explain_validation_error(message: str, schema: _Schema) -> str:
    """Reword a msgspec message in TOML terms. msgspec exposes the location and the cause only as text."""
    cause, _, location = message.partition(" - at `$")
    setting_path = location.strip("`.")
    if field_match := re.fullmatch(r"Object missing required field `(.*)`", cause, re.DOTALL):
        return f"the setting {_join_setting_path(setting_path, field_match[1])} is missing"
    if field_match := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        hint = _suggest_setting(field_match[1].lower(), _strip_indices(setting_path), schema)
        return f"unknown setting {_join_setting_path(setting_path, field_match[1])!r}; {hint}"

    cause = cause.replace("`", "").replace(" | null", "").replace("object", "table")
    expected_type = schema.get(_strip_indices(setting_path))
    if choices := _get_choices(expected_type):
        cause += f"; choose one of {', '.join(map(str, choices))}"
    elif description := _get_description(expected_type):
        cause = f"expected {description}"
    elif type_hint := next((hint for pattern, hint in _TYPE_HINTS.items() if re.match(pattern, cause)), None):
        cause += f"; {type_hint.format(setting_path=setting_path)}"
    return f"{setting_path}: {cause[0].lower()}{cause[1:]}" if setting_path else cause


def _suggest_setting(unknown_name: str, section: str, schema: _Schema) -> str:
    split_paths = [setting_path.rpartition(".") for setting_path in schema]
    section_names = [name for parent, _, name in split_paths if parent == section]
    if similar_names := get_close_matches(unknown_name, section_names, n=1):
        return f"did you mean {similar_names[0]}?"
    if other_paths := [setting_path for setting_path in schema if setting_path.endswith(f".{unknown_name}")]:
        return f"does it belong under [{other_paths[0].rpartition('.')[0]}]?"
    return f"known there: {', '.join(section_names)}"


def _join_setting_path(section: str, name: str) -> str:
    return f"{section}.{name}".lstrip(".")


def _strip_indices(setting_path: str) -> str:
    return re.sub(r"\[.*?\]", "", setting_path)


def _flatten_schema(type_info: Any, section: str = "") -> _Schema:
    schema: _Schema = {}
    for field in getattr(type_info, "fields", ()):
        setting_path = _join_setting_path(section, field.encode_name)
        schema[setting_path] = field.type
        schema |= _flatten_schema(field.type, setting_path)
    for member_type in _get_member_types(type_info):
        schema |= _flatten_schema(member_type, section)
    return schema


def _get_member_types(type_info: Any) -> list[Any]:
    """Return the alternatives of a union, or the item type of a collection."""
    item_type = getattr(type_info, "item_type", None)
    return [item_type] if item_type else list(getattr(type_info, "types", ()))


def _get_choices(type_info: Any) -> list[Any]:
    """Return the literal values that a setting, or each of its items, may have."""
    member_choices = [choice for member_type in _get_member_types(type_info) for choice in _get_choices(member_type)]
    return [*getattr(type_info, "values", ()), *member_choices]


def _get_description(type_info: Any) -> str:
    """Return the `Meta(description=...)` of a setting, which for an optional one is on a member of the union."""
    json_schema = getattr(type_info, "extra_json_schema", None) or {}
    return json_schema.get("description") or "".join(map(_get_description, getattr(type_info, "types", ())))
