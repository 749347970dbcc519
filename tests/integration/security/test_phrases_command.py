import json

import pytest

from lipgate.cli import main
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.phrases import load_phrase
from tests.support.speech import encode_pcm, encode_wav, load_speech

BUNDLE = Bundle("lobby", "appliance", generate_key())


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "phrases"


@pytest.fixture
def command(tmp_path, output_directory):
    BUNDLE.save(tmp_path / "key")
    return ["phrases", "--key", str(tmp_path / "key"), "-o", str(output_directory), "--json"]


def test_phrases_are_installed_all_or_none_and_listed(tmp_path, command, output_directory, capsys):
    samples = load_speech()[:8000]
    (tmp_path / "floor-3.wav").write_bytes(encode_wav(samples))
    (tmp_path / "floor-3.txt").write_text("三楼\r\n", "utf-8-sig")
    (tmp_path / "invalid.wav").write_bytes(b"not audio")
    valid_paths = [str(path) for path in tmp_path.glob("floor-3.*")]
    assert main([*command, *valid_paths, str(tmp_path / "invalid.wav")]) == 1
    assert not output_directory.exists()
    assert "invalid.wav" in capsys.readouterr().err
    for input_paths in valid_paths, []:
        assert main([*command, *input_paths]) == 0
        listing = json.loads(capsys.readouterr().out)["phrases"]
        assert listing == [{"name": "floor-3", "seconds": 0.5, "priority": "normal", "caption": "三楼"}]
    assert load_phrase(output_directory, "floor-3", BUNDLE.key, "lobby").pcm == encode_pcm(samples)


def test_phrase_expression_must_be_known(tmp_path, command, output_directory, capsys):
    audio_path = tmp_path / "up.wav"
    audio_path.write_bytes(encode_wav(load_speech()[:3200]))
    assert main([*command, str(audio_path), "--expression", "hapy"]) == 1
    assert "unknown expression 'hapy'" in capsys.readouterr().err
    assert main([*command, str(audio_path), "--expression", "Happy"]) == 0
    assert load_phrase(output_directory, "up", BUNDLE.key, "lobby").expression == "happy"
