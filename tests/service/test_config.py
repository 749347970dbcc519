from pathlib import Path

import pytest

from lipgate_errors import InputError
from lipgate_service.config import SettingsSection, load_settings
from lipgate_service.logging_setup import LogLevel


class ExampleRule(SettingsSection):
    when: str
    above: float = 0.0


class ExamplePage(SettingsSection):
    listen: str = "127.0.0.1"
    key: Path | None = None


class ExampleSettings(SettingsSection):
    log: LogLevel = "info"
    page: ExamplePage = ExamplePage()
    rules: tuple[ExampleRule, ...] = ()


def load_toml(directory, text):
    path = directory / "settings.toml"
    path.write_bytes(text.encode())
    return load_settings(path, ExampleSettings)


def test_windows_file_loads_and_paths_are_relative_to_its_directory(tmp_path):
    settings = load_toml(tmp_path, '\ufeff[page]\r\nkey = "keys/a"\r\n[[rules]]\r\nwhen = "wet"\r\nabove = 1\r\n')
    assert settings == ExampleSettings(page=ExamplePage(key=tmp_path / "keys/a"), rules=(ExampleRule("wet", 1.0),))


def test_names_and_choices_are_case_insensitive_and_free_text_is_preserved(tmp_path):
    settings = load_toml(tmp_path, 'Log = "DEBUG"\n[PAGE]\nListen = "Null"\n[[Rules]]\nWhen = "INFO"\nabove = 1.5')
    assert settings == ExampleSettings("debug", ExamplePage("Null"), (ExampleRule("INFO", 1.5),))


def test_syntax_error_omits_the_line_content(tmp_path):
    with pytest.raises(InputError, match="line 1") as raised:
        load_toml(tmp_path, "password = hunter2\n")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[page]\nLissen = "x"', "unknown setting 'page.Lissen'; did you mean listen?"),
        ('listen = "x"', "does it belong under [page]?"),
        ('[[rules]]\nwhen = "a"\nzzz = 1', "unknown setting 'rules[0].zzz'; known there: when, above"),
        ('[[rules]]\nwhen = "a"\nabove = nan', "rules.above must be a finite number"),
        ("[[rules]]\nabove = 1", "the setting rules[0].when is missing"),
        ("[page]\nlisten = 80", "page.listen: expected str, got int"),
        ("[page]\nkey = 80", "page.key: expected a path"),
        ('log = "loud"', "choose one of debug, error, info, warning"),
        ("\nlog = info\n", "line 2, column 10); put text in quotes"),
        ("[page]\nlisten = 127.0.0.1:80", "put text in quotes"),
        ("[page]\nlisten = #ff0000", "put text in quotes"),
        ("[[rules]]\nabove = 0,5", "write a decimal point"),
        ("[[rules]]\nabove = 90s", "give numbers no unit"),
        ('[[rules]]\nabove = "0,5"', "rules[0].above: expected float, got str; write a plain number"),
        ("[[rules]]\nabove = 00:01:30", "write a plain number"),
        ("[rules]\nabove = 1", "write [[rules]]"),
        ("log = “info”", "straight quotes"),
        ('log =\xa0"info"', "no-break space"),
        ('[page]\nkey = "C:\\Users\\me"', "'single quotes'"),
        ("on = True", "true or false, in lower case"),
        ('My settings\r\nlog = "info"', "begin any other line with #"),
        ('log = "info"\nlog = "debug"\n', "set twice"),
        ("log: info", "write name = value"),
        ('log = "info"\nLOG = "debug"', "log is set twice"),
    ],
)
def test_invalid_setting_error_names_cause_and_fix(tmp_path, text, expected_message):
    with pytest.raises(InputError) as raised:
        load_toml(tmp_path, text)
    assert expected_message in str(raised.value)
