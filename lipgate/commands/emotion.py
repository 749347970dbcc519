"""`lipgate emotion`: recognise emotion in audio, videos and photos."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from lipgate.commands._file_results import print_file_results
from lipgate_errors import InputError

if TYPE_CHECKING:
    from lipgate_models.emotion import EmotionPrediction, EmotionSpan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="audio, a video or a photo")
    parser.add_argument("--model", type=Path, help="the output of `lipgate train emotion`")
    parser.add_argument("--timeline", action="store_true", help="also give results over time, with speech marked")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.mp4", help="a copy with a labelled box on the face")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")


def run_command(args: argparse.Namespace) -> int:
    from lipgate_edge.perception.media_files import read_recording
    from lipgate_models.emotion import EmotionRecogniser

    if args.output and len(args.files) > 1:
        raise InputError(f"-o annotates one file, not {len(args.files)}; name only one")
    if args.output and args.output.exists() and args.output.samefile(args.files[0]):
        raise InputError(f"-o would overwrite {args.files[0]}; choose another name")
    recogniser = EmotionRecogniser(args.model)

    def process_file(file_name: str) -> str:
        recording = read_recording(Path(file_name))
        prediction = recording.predict_emotion(recogniser)
        spans = recording.predict_timeline(recogniser) if args.timeline or args.output else []
        if args.output:
            from lipgate_edge.perception.annotation import write_annotated_copy

            write_annotated_copy(Path(file_name), recording, spans, args.output)
        if args.json:
            result = {"file": file_name, **_serialise_prediction(prediction)}
            if args.timeline:
                result["timeline"] = [_serialise_span(span) for span in spans]
            return json.dumps(result)
        lines = [f"{file_name}: {_format_prediction(prediction)}"]
        if args.timeline:
            lines += map(_format_span, spans)
        return "\n".join(lines)

    return print_file_results(args.files, process_file)


def _serialise_prediction(prediction: EmotionPrediction) -> dict[str, object]:
    scores = {label: round(score, 5) for label, score in prediction.scores.items()}
    return {"emotion": prediction.emotion, "scores": scores}


def _serialise_span(span: EmotionSpan) -> dict[str, object]:
    return {
        "start": span.start,
        "end": span.end,
        "speech": span.has_speech,
        "face": span.has_face,
        **_serialise_prediction(span.prediction),
    }


def _format_prediction(prediction: EmotionPrediction) -> str:
    if not prediction.emotion:
        return "no emotion"
    return f"{prediction.emotion} ({prediction.scores[prediction.emotion]:.0%})"


def _format_span(span: EmotionSpan) -> str:
    speech_label = "speech" if span.has_speech else "no speech"
    face_label = "face" if span.has_face else "no face"
    interval = f"{span.start:8.2f} to {span.end:6.2f} s"
    return f"{interval}  {speech_label:9}  {face_label:7}  {_format_prediction(span.prediction)}"
