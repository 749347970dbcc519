"""`lipgate lipread`: read words from the lips in videos."""

import argparse
import json
from pathlib import Path

from lipgate.commands._console import print_error
from lipgate.commands._file_results import print_file_results
from lipgate_errors import InputError

DEFAULT_VOCABULARY = "digits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("videos", nargs="+", metavar="VIDEO", help="one face, from the front")
    parser.add_argument("--engine", choices=["network", "dhmm"], default="network", help="default: network")
    parser.add_argument(
        "--vocabulary", choices=["digits", "grid"], help="one word, zero to nine (the default), or a GRID sentence"
    )
    parser.add_argument("--model", type=Path, help="the output of `lipgate train lipread`")
    parser.add_argument("--listen", action="store_true", help="also use the audio, weighted by its estimated SNR")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")


def run_command(args: argparse.Namespace) -> int:
    from lipgate_edge.perception.media_files import read_audio_track, read_mouth_clip
    from lipgate_models.lipread import LipReader

    if args.model and args.model.is_dir():
        reader = LipReader(args.vocabulary or DEFAULT_VOCABULARY, args.engine, weights_directory=args.model)
    elif args.model and args.vocabulary:
        raise InputError(f"{args.model} has its own words; leave out --vocabulary")
    else:
        reader = LipReader(args.model or args.vocabulary or DEFAULT_VOCABULARY, args.engine)
    if args.listen and not reader.supports_audio:
        print_error(f"{args.model} has words that were enrolled without audio, so --listen is ignored")

    def process_file(file_name: str) -> str:
        clip = read_mouth_clip(Path(file_name))
        if not len(clip):
            print_error(f"{file_name} shows no face")
        audio = read_audio_track(Path(file_name)) if args.listen else None
        result = reader.read_clip(clip, audio)
        if args.json:
            return json.dumps({"file": file_name, "text": result.text, "confidence": round(result.confidence, 4)})
        return f"{file_name}: {result.text} ({result.confidence:.0%})" if result.text else f"{file_name}: no word"

    return print_file_results(args.videos, process_file)
