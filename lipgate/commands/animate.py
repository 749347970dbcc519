"""`lipgate animate`: audio files to video or animation curves."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from lipgate.commands._argument_types import make_float_parser
from lipgate.commands._console import exit_on_sigterm, print_error, reject_terminal_input
from lipgate.commands._face_options import add_face_arguments, create_avatar, create_lip_sync, parse_expression
from lipgate_edge.export.formats import EXPORT_FORMATS, ExportFormat
from lipgate_edge.export.options import ExportOptions
from lipgate_edge.export.output_paths import check_output_paths, derive_output_paths, is_directory_output, select_format
from lipgate_errors import InputError

MIN_FPS = 1
MAX_FPS = 240
EXTENDED_SHAPES = "GHX"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("audio", nargs="+", metavar="AUDIO", help="audio or video files; - is standard input")
    add("-o", "--output", required=True, metavar="OUT", help="a file, - for standard output, or a directory")
    add(
        "-f",
        "--format",
        type=str.lower,
        choices=EXPORT_FORMATS,
        metavar="FORMAT",
        help=f"{', '.join(EXPORT_FORMATS)} (default: by OUT's extension; mp4 for a directory)",
    )
    add("--fps", type=make_float_parser(MIN_FPS, MAX_FPS), help="frames per second (default: depends on the format)")
    add("--plot", nargs="?", const="", metavar="PNG", help="also plot the waveform and curves, by default beside OUT")
    add(
        "--life",
        action=argparse.BooleanOptionalAction,
        help="idle animation: blinks, gaze and head movement (default: in video, and with --expression)",
    )
    add("-q", "--quiet", action="store_true", help="show no progress bar")
    add("--json", action="store_true", help="report the written files as JSON")
    add_face_arguments(parser)
    rhubarb_group = parser.add_argument_group("Rhubarb formats")
    rhubarb_group.add_argument(
        "--extended-shapes",
        type=str.upper,
        default=EXTENDED_SHAPES,
        metavar=EXTENDED_SHAPES,
        help="the mouth shapes that your character has beyond A-F",
    )
    rhubarb_group.add_argument(
        "--preston-blair", action="store_true", help="in a DAT file, write MBP, AI, ... instead of the letters"
    )


@exit_on_sigterm()
def run_command(args: argparse.Namespace) -> int:
    from lipgate_edge.export.batch import ExportJob, run_export_jobs

    reject_terminal_input(args.audio)
    is_directory = is_directory_output(args.audio, args.output)
    export_format = select_format(args.format, args.output, is_directory)
    if is_directory:
        output_paths = derive_output_paths(args.audio, Path(args.output), export_format.suffix)
    else:
        output_paths = {args.audio[0]: Path(args.output)}
    if args.output == "-":
        _check_standard_output(args, export_format)
    jobs = [ExportJob(input_path, path, _get_plot_path(args, path)) for input_path, path in output_paths.items()]
    written_paths = [path for job in jobs for path in (job.output_path, job.plot_path) if path]
    check_output_paths(written_paths, _list_input_files(args))

    options = _build_export_options(args, export_format)
    show_progress = not args.quiet and sys.stderr.isatty()
    results = []
    for result in run_export_jobs(
        jobs, export_format, options, partial(create_lip_sync, args), args.rate, show_progress
    ):
        if result.error:
            print_error(result.error)
        elif result.is_silent:
            print_error(f"{result.input_path} is all silence; the mouth stays closed")
        results.append(result)
    failure_count = sum(result.error is not None for result in results)
    if failure_count and len(jobs) > 1:
        print_error(f"{failure_count} of {len(jobs)} files failed; {len(jobs) - failure_count} are in {args.output}")
    if args.json:
        print(json.dumps([result.to_json_object() for result in results], indent=2))
    return 1 if failure_count else 0


def _check_standard_output(args: argparse.Namespace, export_format: ExportFormat) -> None:
    if args.json:
        raise InputError("--json cannot share standard output with -o -; give -o a file")
    if export_format.is_video and sys.stdout.isatty():
        raise InputError(f"standard output is a terminal, which cannot show {export_format.name}; give -o a file")


def _list_input_files(args: argparse.Namespace) -> list[str | Path]:
    """Return every file that the command reads, and so must not overwrite."""
    from lipgate_models.io.inference import MODEL_SUFFIXES, get_model_file

    paths: list[str | Path] = list(args.audio)
    if args.model:
        paths += [get_model_file(args.model, suffix) for suffix in MODEL_SUFFIXES]
    if args.avatar:
        from lipgate_edge.avatar.loading import list_avatar_files

        paths += list_avatar_files(args.avatar)
    return paths


def _get_plot_path(args: argparse.Namespace, output_path: Path) -> Path | None:
    if args.plot is None:
        return None
    if not args.plot:
        if args.output == "-":
            raise InputError("with -o -, give --plot the name of a .png file")
        return output_path.with_suffix(".png")
    if not args.plot.lower().endswith(".png"):
        raise InputError(f"--plot takes the name of a .png file, not {args.plot}; put a bare --plot last")
    if len(args.audio) > 1:
        raise InputError(f"with several inputs, use a bare --plot: each plot goes into {args.output}")
    return Path(args.plot)


def _build_export_options(args: argparse.Namespace, export_format: ExportFormat) -> ExportOptions:
    fps = args.fps or export_format.default_fps
    width, height = args.size
    if fps > export_format.max_fps:
        raise InputError(
            f"--fps {fps:g} is too high: {export_format.name} allows at most {export_format.max_fps:g} frames a second"
        )
    if export_format.name == "fap" and fps != int(fps):
        raise InputError(f"a FAP file needs a whole number of frames a second, not {fps:g}; use --fps {round(fps)}")
    if export_format.name == "mp4" and (width % 2 or height % 2):
        raise InputError(f"an MP4 needs an even width and height, not --size {width}x{height}")
    if set(args.extended_shapes) - set(EXTENDED_SHAPES):
        raise InputError(f"--extended-shapes takes any of G, H and X, or '' for none, not {args.extended_shapes!r}")
    if args.expression and args.life is False:
        raise InputError(f"--expression {args.expression} needs the idle animation; leave out --no-life")
    has_idle_animation = (export_format.is_video or args.expression) if args.life is None else args.life
    return ExportOptions(
        fps=fps,
        avatar=create_avatar(args) if export_format.is_video else None,
        expression=parse_expression(args.expression) if has_idle_animation else None,
        extended_shapes=args.extended_shapes,
        preston_blair=args.preston_blair,
    )
