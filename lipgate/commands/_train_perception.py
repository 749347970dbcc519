"""`lipgate train lipread` and `lipgate train emotion`. Only --data needs torch."""

import argparse
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from lipgate.commands._console import print_error
from lipgate_errors import InputError

if TYPE_CHECKING:
    from lipgate_models.lipread.enrolment import WordExample

MIN_RECORDED_WORDS = 2
EXAMPLE_COUNT_CHOICES = range(2, 21)


def add_lipread_arguments(parser: argparse.ArgumentParser) -> None:
    _add_source_arguments(parser, "word")
    parser.add_argument("--work", type=Path, default=Path("build/senses"), help="the cache directory for --data")
    parser.add_argument("--record", nargs="+", metavar="WORD", help="prompt for these words and record them")
    parser.add_argument("--camera", default="usb", help="usb (the default), picamera2, or a video file")
    parser.add_argument(
        "--examples", type=int, choices=EXAMPLE_COUNT_CHOICES, default=5, metavar="N", help="per word (default: 5)"
    )
    parser.set_defaults(train_model=_train_lipread)


def add_emotion_arguments(parser: argparse.ArgumentParser) -> None:
    _add_source_arguments(parser, "emotion")
    parser.set_defaults(train_model=_train_emotion)


def _add_source_arguments(parser: argparse.ArgumentParser, label_type: str) -> None:
    parser.add_argument(
        "directory", nargs="?", type=Path, metavar="DIRECTORY", help=f"has a directory of clips for each {label_type}"
    )
    parser.add_argument("--data", type=Path, help="rebuild the shipped weights from the corpora in this directory")
    parser.set_defaults(needs_torch=False)


def _train_lipread(args: argparse.Namespace) -> None:
    if sum(1 for source in (args.directory, args.record, args.data) if source) != 1:
        raise InputError("name one of: a DIRECTORY of clips, words to --record, or --data to rebuild from")
    if args.data:
        from lipgate_models.lipread.training.train import DEFAULT_STEP_COUNT, train_lip_readers

        train_lip_readers(args.data, args.work, args.output, args.steps or DEFAULT_STEP_COUNT)
        return
    from lipgate_models.io.archive import KIND_MEMBER
    from lipgate_models.io.atomic import check_overwrite, open_atomic
    from lipgate_models.lipread.enrolment import pack_examples

    check_overwrite(args.output, KIND_MEMBER, "a model")
    with open_atomic(args.output) as file:  # opened first, so that an unwritable path fails before any recording
        if args.record:
            examples = _record_word_examples(args.record, args.camera, args.examples)
        else:
            examples = _read_word_examples(args.directory)
        file.write(pack_examples(examples))
    _print_summary(Counter(example.word for example in examples), "lipread", args.output)


def _read_word_examples(directory: Path) -> list[WordExample]:
    from lipgate_edge.perception.media_files import read_audio_track, read_mouth_clip
    from lipgate_models.io.labelled_files import IMAGE_SUFFIXES, find_labelled_files
    from lipgate_models.lipread.enrolment import WordExample

    return [
        WordExample.from_clip(word, read_mouth_clip(path), read_audio_track(path), str(path))
        for word, paths in find_labelled_files(directory, "word", IMAGE_SUFFIXES).items()
        for path in paths
    ]


def _record_word_examples(words: list[str], camera_name: str, examples_per_word: int) -> list[WordExample]:
    from lipgate_edge.devices.camera import open_file_camera, open_pi_camera, open_usb_camera
    from lipgate_edge.perception.word_enrolment import record_examples

    if len(set(words)) < MIN_RECORDED_WORDS:
        raise InputError(f"--record needs at least two different words, not {' '.join(words)!r}")
    match camera_name:
        case "usb":
            camera = open_usb_camera()
        case "picamera2":
            camera = open_pi_camera()
        case _:
            camera = open_file_camera(Path(camera_name))
    with closing(camera):
        return record_examples(camera, words, examples_per_word, lambda prompt: print(prompt, file=sys.stderr))


def _train_emotion(args: argparse.Namespace) -> None:
    if bool(args.directory) == bool(args.data):
        raise InputError("name either a DIRECTORY of clips, or --data to rebuild from")
    if args.data:
        from lipgate_models.emotion.training.train import DEFAULT_STEP_COUNT, train_emotion

        train_emotion(args.data, args.output, args.steps or DEFAULT_STEP_COUNT)
        return
    from lipgate_edge.perception.media_files import read_recording
    from lipgate_models.emotion import EmotionTrainingSet
    from lipgate_models.io.archive import KIND_MEMBER
    from lipgate_models.io.atomic import check_overwrite, open_atomic
    from lipgate_models.io.labelled_files import find_labelled_files

    check_overwrite(args.output, KIND_MEMBER, "a model")
    training_set = EmotionTrainingSet()
    clip_counts = Counter[str]()
    with open_atomic(args.output) as file:
        for directory_name, paths in find_labelled_files(args.directory, "emotion").items():
            label = directory_name.lower()
            for path in paths:
                if training_set.add_recording(label, read_recording(path)):
                    clip_counts[label] += 1
                else:
                    print_error(f"skipped {path}: it contains no speech and shows no face")
            if not clip_counts[label]:
                raise InputError(
                    f"no clip in {args.directory / directory_name} contains speech or shows a face; add some that do"
                )
        file.write(training_set.fit_model())
    _print_summary(clip_counts, "emotion", args.output)


def _print_summary(clip_counts: Counter[str], command: str, model_path: Path) -> None:
    print("Trained on", ", ".join(f"{label} ({count})" for label, count in clip_counts.items()))
    print(f"Use it with: lipgate {command} --model {model_path} FILE")
