import json
import os
from contextlib import suppress

import pytest

from lipgate_errors import InputError
from lipgate_link.keys import KEY_BYTES, Bundle, generate_key, parse_broker_url, validate_name, validate_topic_prefix
from tests.support.mutation import FUZZ_ITERATIONS, generate_mutations

KEY = bytes(range(KEY_BYTES))
FORMAT_1_KEY_FILE = """{"format": 1, "name": "lobby", "kind": "appliance", "brokers": ["mqtts://hub"], "prefix": "a/b",
"key": "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=", "ca": null, "username": "lobby", "password": "hunter2"}"""


def test_key_file_is_private_and_repr_omits_secrets(tmp_path):
    bundle = Bundle("lobby", "appliance", generate_key(), password="hunter2")
    path = tmp_path / "keys" / "lobby.key"
    bundle.save(path)
    path.chmod(0o644)
    bundle.save(path)
    assert Bundle.load(path) == bundle
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(path.parent) == ["lobby.key"]
    assert "hunter2" not in repr(bundle)
    assert repr(bundle.key) not in repr(bundle)


def test_failed_write_keeps_previous_key_file(tmp_path, monkeypatch):
    def fail_fsync(_descriptor):
        raise OSError("disk full")

    path = tmp_path / "lobby.key"
    previous = Bundle("lobby", "appliance", KEY)
    previous.save(path)
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="disk full"):
        Bundle("lobby", "appliance", generate_key()).save(path)
    assert Bundle.load(path) == previous
    assert os.listdir(tmp_path) == ["lobby.key"]


def test_format_1_key_file_loads_with_bom_and_crlf(tmp_path):
    path = tmp_path / "lobby.key"
    path.write_text(FORMAT_1_KEY_FILE, "utf-8-sig", newline="\r\n")
    assert Bundle.load(path) == Bundle("lobby", "appliance", KEY, ("mqtts://hub",), "a/b", None, "lobby", "hunter2")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"format": 2, "more": 1}, "newer lipgate"),
        ({"key": "AAAA"}, "must be 32 bytes"),
        ({"name": "a/#"}, "must be 1 to 32"),
        ({"prefix": "site.one"}, "topic prefix"),
        ({"brokers": []}, "at least one broker"),
        ({"brokers": ["hub:1883"]}, "must look like mqtt://"),
        ({"brokers": ["mqtt://me:hunter2@hub"]}, "must not contain a login"),
        ({"broker": "x"}, "unknown field `broker`"),
    ],
)
def test_invalid_key_file_error_names_cause(tmp_path, overrides, expected_message):
    path = tmp_path / "lobby.key"
    path.write_text(json.dumps(json.loads(FORMAT_1_KEY_FILE) | overrides))
    with pytest.raises(InputError, match=expected_message) as raised:
        Bundle.load(path)
    assert "hunter2" not in str(raised.value)


def test_mutated_key_file_loads_or_raises_input_error(tmp_path):
    path = tmp_path / "lobby.key"
    Bundle("lobby", "appliance", KEY).save(path)
    for index, data in enumerate(generate_mutations([path.read_bytes()], FUZZ_ITERATIONS // 5)):
        mutated_path = tmp_path / str(index)
        mutated_path.write_bytes(data)
        with suppress(InputError):
            assert len(Bundle.load(mutated_path).key) == KEY_BYTES


@pytest.mark.parametrize("text", ["", "a.b", "a+", "#", "a b", "a\n", "-a", "../a", "x" * 65, "é"])
def test_names_unsafe_in_topics_or_paths_are_rejected(text):
    with pytest.raises(InputError):
        validate_name(text)
    if text != "-a":
        with pytest.raises(InputError):
            validate_topic_prefix(text)


def test_broker_url_parsing():
    assert parse_broker_url("mqtts://hub") == ("hub", 8883, True)
    assert parse_broker_url("mqtt://[::1]:99") == ("::1", 99, False)
