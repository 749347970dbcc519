"""`lipgate stream`: live lip sync for other programs."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from lipgate.commands._argument_types import make_float_parser
from lipgate.commands._console import exit_on_sigterm, reject_terminal_input
from lipgate.commands._face_options import add_face_arguments, create_avatar, create_lip_sync, parse_expression
from lipgate_errors import InputError

if TYPE_CHECKING:
    from lipgate_edge.streaming.outputs import FrameOutput
    from lipgate_edge.streaming.runner import SampleChunk
    from lipgate_edge.streaming.websocket import WebSocketOutput

DEFAULT_WEBSOCKET_PORT = 8765
MAX_FRAME_OFFSET_S = 1
NULL_SPEAKER_RATE_HZ = 8000  # the speaker only paces playback, so the lowest rate is cheapest
CLIENT_POLL_INTERVAL_S = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", nargs="?", metavar="AUDIO", help="an audio file, or - for standard input")
    parser.add_argument("--microphone", nargs="?", const="", metavar="NAME", help="use a microphone instead")
    parser.add_argument("--play", action="store_true", help="play the audio; frames follow the speaker's clock")
    parser.add_argument("--speaker", metavar="NAME", help="play on the device whose name contains this")
    parser.add_argument(
        "--ahead",
        type=make_float_parser(-MAX_FRAME_OFFSET_S, MAX_FRAME_OFFSET_S),
        default=0.0,
        metavar="SECONDS",
        help="send frames this early, or late if negative",
    )
    add_output = parser.add_argument_group("outputs (any combination; JSON lines if none is given)").add_argument
    add_output("--json", action="store_true", help="a line for each frame on standard output")
    add_output(
        "--fields",
        default="jaw,visemes,blendshapes,landmarks",
        metavar="LIST",
        help="the fields of a JSON frame: %(default)s (the default), faps, rig",
    )
    add_output(
        "--websocket",
        nargs="?",
        const="",
        metavar="HOST:PORT",
        help=f"serve JSON frames (default: 127.0.0.1:{DEFAULT_WEBSOCKET_PORT})",
    )
    add_output("--page", type=Path, metavar="DIRECTORY", help="serve your page beside the WebSocket")
    add_output("--origin", action="append", default=[], metavar="URL", help="allow WebSocket clients from this origin")
    add_output("--wait", action=argparse.BooleanOptionalAction, help="wait for a WebSocket client (default: for files)")
    add_output("--vmc", nargs="?", const="", metavar="HOST:PORT", help="send VMC (default: 127.0.0.1:39539)")
    add_output("--vmc-shapes", choices=["vrm", "arkit"], default="vrm", help="A I U E O, or perfect sync")
    add_output("--window", action="store_true", help="show the avatar")
    add_face_arguments(parser)


@exit_on_sigterm()
def run_command(args: argparse.Namespace) -> None:
    from lipgate_edge.devices.pacing import PacedSpeaker
    from lipgate_edge.devices.portaudio import PortAudioSpeaker
    from lipgate_edge.playback import Player
    from lipgate_edge.streaming.frame_scheduler import FrameScheduler
    from lipgate_edge.streaming.runner import stream_frames

    if (args.audio is None) == (args.microphone is None):
        raise InputError("give one source, before the options: a file, - for standard input, or --microphone")
    is_audible = args.play or args.speaker is not None
    with ExitStack() as stack:
        chunks = _open_microphone(args, stack) if args.audio is None else _open_recording(args, stack)
        speaker = PortAudioSpeaker(args.speaker).require_device() if is_audible else PacedSpeaker(NULL_SPEAKER_RATE_HZ)
        player = Player() if is_audible or args.audio is not None else None  # a microphone provides its own clock
        scheduler = FrameScheduler(cache(partial(create_lip_sync, args)), player, args.ahead)
        outputs = _open_outputs(args, stack)
        if player:
            stack.enter_context(closing(speaker)).start(player.pull_samples)
        stream_frames(chunks, scheduler, outputs)


def _open_microphone(args: argparse.Namespace, stack: ExitStack) -> Iterator[SampleChunk]:
    from lipgate_edge.devices.portaudio import PortAudioMicrophone

    microphone = stack.enter_context(closing(PortAudioMicrophone(args.microphone or None).require_device()))
    return ((samples, microphone.rate) for samples in microphone.chunks())


def _open_recording(args: argparse.Namespace, stack: ExitStack) -> Iterator[SampleChunk]:
    """Open a file at once, so that it fails early. Open a pipe lazily, because reading its header may block."""
    from lipgate_models.media import open_audio

    reject_terminal_input([args.audio])
    is_pipe = args.audio == "-" or Path(args.audio).is_fifo()
    file_reader = None if is_pipe else stack.enter_context(open_audio(args.audio, args.rate))

    def read_chunks() -> Iterator[SampleChunk]:
        reader = file_reader or open_audio(args.audio, args.rate)
        for samples in reader:
            yield samples, reader.rate

    return read_chunks()


def _open_outputs(args: argparse.Namespace, stack: ExitStack) -> list[FrameOutput]:
    from lipgate_edge.streaming.outputs import JsonLinesOutput, parse_fields

    fields = parse_fields(args.fields)
    outputs: list[FrameOutput] = []
    if args.vmc is not None:
        from lipgate_edge.streaming.vmc import DEFAULT_VMC_PORT, VmcOutput
        from lipgate_service.addresses import parse_address

        host, port = parse_address(args.vmc, DEFAULT_VMC_PORT)
        outputs.append(stack.enter_context(closing(VmcOutput(host, port, use_arkit=args.vmc_shapes == "arkit"))))
    if args.websocket is not None or args.page or args.origin:
        outputs.append(_open_websocket(args, fields, stack))
    if args.window or args.avatar:
        from lipgate_edge.streaming.window import WindowOutput

        window = WindowOutput(create_avatar(args), parse_expression(args.expression))
        outputs.append(stack.enter_context(closing(window)))
    if args.json or not outputs:
        outputs.append(JsonLinesOutput(sys.stdout.buffer, fields))
    return outputs


def _open_websocket(args: argparse.Namespace, fields: list[str], stack: ExitStack) -> WebSocketOutput:
    from lipgate_edge.streaming.websocket import WebSocketOutput
    from lipgate_service.addresses import format_address, parse_address
    from lipgate_service.web_server import WebServer
    from lipgate_service.web_sessions import SessionStore

    listen_address = format_address(*parse_address(args.websocket or "", DEFAULT_WEBSOCKET_PORT))
    token = os.environ.get("LIPGATE_STREAM_TOKEN")
    sessions = None
    if args.page and not token:  # each run has a new token, but an open page must reconnect to the next run
        state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        sessions = SessionStore(state_directory / "lipgate/stream-sessions.json", outlives_token=True)
    server = WebServer(listen_address, token, origins=args.origin, sessions=sessions)
    output = stack.enter_context(closing(WebSocketOutput(server, fields, args.page)))
    print(f"frames: {output.url}", file=sys.stderr)
    if args.page:
        print(f"page: {server.url}", file=sys.stderr)
    should_wait = os.path.isfile(args.audio or "") if args.wait is None else args.wait
    if should_wait:
        print("waiting for the first client", file=sys.stderr)
        while not output.has_client.wait(CLIENT_POLL_INTERVAL_S):  # on Windows, Ctrl-C cannot end an untimed wait
            pass
    return output
