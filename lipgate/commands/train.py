"""`lipgate train`: train your own weights."""

import argparse
from pathlib import Path

from lipgate.commands._argument_types import parse_positive_integer
from lipgate.commands._train_perception import add_emotion_arguments, add_lipread_arguments
from lipgate_errors import InputError
from lipgate_models.training import require_training_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="MODEL", required=True)

    def add_model(name: str, summary: str) -> argparse.ArgumentParser:
        model_parser = subparsers.add_parser(name, help=summary, description=summary)
        model_parser.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL", help="the output path")
        model_parser.add_argument("--steps", type=parse_positive_integer, help="training steps (default: per model)")
        model_parser.set_defaults(needs_torch=True)
        return model_parser

    lipsync_parser = add_model("lipsync", "tune the lip-sync network to one speaker's videos, or rebuild it")
    _add_video_arguments(lipsync_parser, nargs="*")
    lipsync_parser.add_argument("--data", type=Path, help="rebuild from the corpora in this directory")
    lipsync_parser.set_defaults(train_model=_train_lipsync)
    patterns_parser = add_model("patterns", "rebuild the pattern engine from a data directory")
    patterns_parser.add_argument("--data", type=Path, required=True, help="the directory of corpora")
    patterns_parser.set_defaults(train_model=_train_patterns)
    for model_parser in (lipsync_parser, patterns_parser):
        model_parser.add_argument("--work", type=Path, default=Path("build/speech"), help="for labels and checkpoints")

    avatar_parser = add_model("avatar", "train a generator for one person's whole face on their videos, for --avatar")
    avatar_parser.set_defaults(train_model=_train_avatar)
    mouth_parser = add_model("mouth", "rebuild the generator that renders the inside of a photo's mouth")
    mouth_parser.set_defaults(train_model=_train_mouth)
    for model_parser in (avatar_parser, mouth_parser):
        _add_video_arguments(model_parser, nargs="+")
        model_parser.add_argument("--work", type=Path, help="keep tracks and checkpoints here, to resume a run")

    add_lipread_arguments(add_model("lipread", "enrol your own words from clips or a camera, or rebuild the models"))
    add_emotion_arguments(add_model("emotion", "train on your own labelled clips, or rebuild the recogniser"))


def run_command(args: argparse.Namespace) -> None:
    if args.needs_torch or args.data:
        require_training_extra()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.train_model(args)


def _add_video_arguments(parser: argparse.ArgumentParser, nargs: str) -> None:
    parser.add_argument("videos", nargs=nargs, type=Path, metavar="VIDEO", help="one person speaking, from the front")
    parser.add_argument("--landmarker", type=Path, metavar="FILE", help="face_landmarker.task, for finer tracking")


def _train_lipsync(args: argparse.Namespace) -> None:
    if bool(args.videos) == bool(args.data):
        raise InputError("name either a speaker's videos to tune to, or --data to rebuild from")
    if args.videos:
        from lipgate_models.lipsync.training.tuning import tune_to_videos

        tune_to_videos(args.videos, args.output, args.landmarker)
    else:
        from lipgate_models.lipsync.training.corpus import load_corpus
        from lipgate_models.lipsync.training.train import DEFAULT_STEP_COUNT, train_network

        train_network(load_corpus(args.data, args.work), args.work, args.output, args.steps or DEFAULT_STEP_COUNT)


def _train_patterns(args: argparse.Namespace) -> None:
    from lipgate_models.lipsync.training.corpus import load_corpus
    from lipgate_models.patterns.training.train import DEFAULT_STEP_COUNT, train_patterns

    train_patterns(load_corpus(args.data, args.work), args.output, args.steps or DEFAULT_STEP_COUNT)


def _train_avatar(args: argparse.Namespace) -> None:
    from lipgate_models.portrait.training.train import DEFAULT_STEP_COUNT, train_avatar

    metrics = train_avatar(
        args.videos,
        args.output,
        step_count=args.steps or DEFAULT_STEP_COUNT,
        landmarker=args.landmarker,
        work_directory=args.work,
    )
    for region in ("face", "mouth"):
        error_before = metrics[f"{region}_error_before"]
        error_after = metrics[f"{region}_error_after"]
        print(f"held-out {region} error: {error_before:.5f} before, {error_after:.5f} after")
    print(f"use it with --avatar {args.output}, or as `path` under [avatar] in the appliance's settings")


def _train_mouth(args: argparse.Namespace) -> None:
    from lipgate_models.mouth.training.train import DEFAULT_STEP_COUNT, train_mouth

    metrics = train_mouth(
        args.videos,
        args.output,
        step_count=args.steps or DEFAULT_STEP_COUNT,
        landmarker=args.landmarker,
        work_directory=args.work,
    )
    for name, value in metrics.items():
        print(f"{name.replace('_', ' ')}: {value:.5g}")
