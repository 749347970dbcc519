import pytest

from lipgate_errors import InputError
from lipgate_link.keys import KEY_BYTES, generate_key
from lipgate_link.phrases import Phrase, decrypt_phrase, encrypt_phrase, install_phrases, list_phrase_names, load_phrase
from tests.support.mutation import generate_mutations

KEY = bytes(range(KEY_BYTES))
PHRASE = Phrase("floor-3", 16000, b"\1\2" * 100, caption="三楼")


def test_installed_phrase_is_encrypted_listed_and_loadable(tmp_path):
    install_phrases(tmp_path, [PHRASE], KEY, "lobby")
    assert list_phrase_names(tmp_path) == ["floor-3"]
    assert load_phrase(tmp_path, "floor-3", KEY, "lobby") == PHRASE
    assert b"\1\2\1\2" not in (tmp_path / "floor-3.phrase").read_bytes()


def test_phrase_name_cannot_escape_directory(tmp_path):
    with pytest.raises(InputError, match="must be 1 to 32"):
        load_phrase(tmp_path, "../floor-3", KEY, "lobby")


def test_phrase_is_bound_to_name_key_and_appliance():
    data = encrypt_phrase(PHRASE, KEY, "lobby")
    for arguments in ("floor-4", KEY, "lobby"), ("floor-3", generate_key(), "lobby"), ("floor-3", KEY, "washer"):
        with pytest.raises(InputError, match="phrase"):
            decrypt_phrase(data, *arguments)


def test_modified_or_truncated_phrase_is_rejected():
    data = encrypt_phrase(PHRASE, KEY, "lobby")
    flipped = [data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :] for offset in range(len(data))]
    truncated = [data[:length] for length in range(len(data))]
    mutated = generate_mutations([encrypt_phrase(Phrase("floor-3", 8000, b"\1\2"), KEY, "lobby")])
    for invalid_data in *flipped, *truncated, *mutated:
        with pytest.raises(InputError, match="phrase"):
            decrypt_phrase(invalid_data, "floor-3", KEY, "lobby")
