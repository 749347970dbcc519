"""The appliance's example settings file, and the errors for invalid settings."""

import re
from pathlib import Path

import msgspec
import pytest

from lipgate_edge.settings import EdgeSettings
from lipgate_errors import InputError
from lipgate_service.config import load_settings

EXAMPLE_PATH = Path(__file__).parents[2] / "deploy/edge.toml"


def test_example_settings_are_valid_and_complete(tmp_path):
    text = EXAMPLE_PATH.read_text()
    example_settings = load_settings(EXAMPLE_PATH, EdgeSettings)
    assert example_settings == EdgeSettings(controller=example_settings.controller)
    (tmp_path / "all.toml").write_text(re.sub(r"^#(?=\S)", "", text, flags=re.MULTILINE))
    sections = msgspec.structs.asdict(load_settings(tmp_path / "all.toml", EdgeSettings))
    for name, section in sections.items():
        for key in getattr(section, "__struct_encode_fields__", [name]):
            assert re.search(rf"^#?{key} = |`{key}`", text, re.MULTILINE), key


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("[screen]\nrotaton = 90", "did you mean rotation"),
        ("[screen]\nrotation = 45", "screen.rotation"),
        ("[screen]\nsize = [100, 100]", "screen.size"),
        ("[speaker]\nvolume = 80", "speaker.volume"),
        ("[speaker]\nkind = 'file'", "speaker: .*`?file"),
        ("volume = 0.5", r"belong under \[speaker\]"),
        ("[conversation]\nmicrophone = 'USB'", "conversation.voice is missing"),
        ("[camera]\nkind = 'webcam'", "camera.kind"),
    ],
)
def test_invalid_setting_error_names_the_key(text, expected_pattern, tmp_path):
    (tmp_path / "edge.toml").write_text(text)
    with pytest.raises(InputError, match=expected_pattern):
        load_settings(tmp_path / "edge.toml", EdgeSettings)
