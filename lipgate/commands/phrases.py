"""`lipgate phrases`: encrypt and install recordings that an appliance can play offline."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipgate.commands._argument_types import PRIORITY_CHOICES
from lipgate.commands._face_options import parse_expression
from lipgate_errors import InputError, ResourceError

if TYPE_CHECKING:
    from lipgate_link.phrases import Phrase

CAPTION_SUFFIXES = (".txt", ".TXT", ".Txt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A phrase takes its name from its file, and its caption from a .txt file of that name beside it."
    add = parser.add_argument
    add("audio", nargs="*", type=Path, metavar="AUDIO", help="omit to verify and list the installed phrases")
    add("--key", required=True, metavar="FILE", help="the appliance's key file, from `lipgate gateway enrol`")
    add("-o", "--folder", required=True, type=Path, dest="directory", help="the appliance's phrase directory")
    add("--priority", choices=PRIORITY_CHOICES, default="normal")
    add("--caption", metavar="TEXT", help="for a single recording")
    add("--expression", default="", metavar="NAME", help="such as happy")
    add("--json", action="store_true", help="print the phrases as JSON")


def run_command(args: argparse.Namespace) -> None:
    from lipgate_link.keys import Bundle
    from lipgate_link.phrases import install_phrases, list_phrase_names, load_phrase
    from lipgate_service.logging_setup import escape_unprintable

    expression = parse_expression(args.expression) if args.expression else ""
    bundle = Bundle.load(args.key).require_kind("appliance")
    if args.caption is not None and len(args.audio) != 1:
        raise InputError("--caption is for one recording; for several, put each caption in a .txt file beside it")
    if not args.audio and not args.directory.is_dir():
        raise ResourceError(f"there is no directory {args.directory}; name some recordings to install there")
    new_phrases = _read_phrases(args, expression)
    install_phrases(args.directory, new_phrases.values(), bundle.key, bundle.name)
    rows = []
    for name in new_phrases or list_phrase_names(args.directory):
        row = _serialise_phrase(load_phrase(args.directory, name, bundle.key, bundle.name))
        rows.append(row)
        if not args.json:
            caption = escape_unprintable(row["caption"])
            print(f"{name:24} {row['seconds']:6.1f} s  {row['priority']:7} {caption}".rstrip())
    if args.json:
        print(json.dumps({"appliance": bundle.name, "phrases": rows}))


def _read_phrases(args: argparse.Namespace, expression: str) -> dict[str, Phrase]:
    from lipgate_link.keys import validate_name
    from lipgate_link.pcm import encode_pcm
    from lipgate_link.phrases import MAX_PHRASE_DURATION_S, Phrase
    from lipgate_link.protocol.messages import get_priority_level
    from lipgate_models.media import read_audio

    priority = get_priority_level(args.priority)
    phrases = {}
    for path in args.audio:
        if path.suffix.lower() == ".txt":  # a shell glob such as recordings/* also matches the captions
            continue
        name = validate_name(path.stem, f"{path}: the phrase's name")
        if name in phrases:
            raise InputError(f"two recordings would both be the phrase {name}; rename one")
        samples, sample_rate = read_audio(path, max_duration_s=MAX_PHRASE_DURATION_S)
        caption = _read_caption(path) if args.caption is None else args.caption
        phrases[name] = Phrase(name, sample_rate, encode_pcm(samples), priority, caption, expression)
    return phrases


def _read_caption(audio_path: Path) -> str:
    """Return the text of the caption file beside `audio_path` as one line, or "" if there is none."""
    from lipgate_service.text_files import read_small_text_file

    for suffix in CAPTION_SUFFIXES:
        caption_path = audio_path.with_suffix(suffix)
        if caption_path.exists():
            try:
                return " ".join(read_small_text_file(caption_path).split())
            except UnicodeDecodeError:
                raise InputError(f"{caption_path} is not UTF-8 text; save it as UTF-8") from None
    return ""


def _serialise_phrase(phrase: Phrase) -> dict[str, Any]:
    from lipgate_link.protocol.messages import BYTES_PER_SAMPLE, PRIORITIES

    return {
        "name": phrase.name,
        "seconds": round(len(phrase.pcm) / BYTES_PER_SAMPLE / phrase.sample_rate, 2),
        "priority": PRIORITIES[phrase.priority],
        "caption": phrase.caption,
    }
