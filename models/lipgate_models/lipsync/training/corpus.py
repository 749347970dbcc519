"""Reads the data folder into labelled clips, and splits them by speaker."""

import csv
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tqdm import tqdm

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipsync.training import espeak, film, nonspeech
from lipgate_models.lipsync.training.align import PhoneAligner, transcribe_sentence
from lipgate_models.lipsync.training.clips import Alignment, LabelledClip, label_clip, load_cached_clips
from lipgate_models.media import read_audio

BENCHMARK_SPEAKERS = {"s2", "s4", "s23", "s30", "s33", "1001", "121", "1089"}  # of the benchmark: never read
SPEECH_FRACTIONS = {"librispeech": 0.52, "grid": 0.19, "speechocean": 0.12, "crema-d": 0.09, "espeak": 0.08}
NOISE_FRACTIONS = {"noise": 0.62, "music": 0.28, "chimes": 0.1}
_SPLIT_BY_CLIP = {"grid", *NOISE_FRACTIONS}  # only one speaker is filmed


@dataclass
class SpeechCorpus:
    training: dict[str, list[LabelledClip]]
    validation: dict[str, list[LabelledClip]]


def load_corpus(data_directory: Path, work_directory: Path, synthetic_count: int = 900) -> SpeechCorpus:
    """Labels are cached in `work_directory`. `synthetic_count` is the number of synthetic sentences."""
    sources: dict[str, Callable[[], Iterable[LabelledClip]]] = {
        "librispeech": lambda: _load_transcribed(data_directory / "librispeech"),
        "speechocean": lambda: _load_transcribed(data_directory / "speechocean"),
        "crema-d": lambda: _load_acted(data_directory / "crema-d"),
        "espeak": lambda: espeak.synthesise_sentences(synthetic_count),
        "noise": lambda: (
            label_clip(name, _read_clip(file), []) for name, file in _find_files(data_directory / "noise").items()
        ),
        "music": lambda: nonspeech.synthesise_music(synthetic_count // 2),
        "chimes": lambda: nonspeech.synthesise_chimes(synthetic_count // 6),
        "grid": lambda: _load_filmed(data_directory / "grid", data_directory / "face_landmarker.task"),
    }
    work_directory.mkdir(parents=True, exist_ok=True)
    corpus = SpeechCorpus({}, {})
    for source, make in sources.items():
        clips = load_cached_clips(work_directory / f"{source}.npz", lambda: tqdm(make(), source, disable=None))  # noqa: B023
        keys = [clip.name if source in _SPLIT_BY_CLIP else clip.speaker for clip in clips]
        held_out = set(sorted(set(keys), key=lambda key: zlib.crc32(key.encode()))[::12])
        corpus.training[source] = [clip for clip, key in zip(clips, keys, strict=True) if key not in held_out]
        corpus.validation[source] = [clip for clip, key in zip(clips, keys, strict=True) if key in held_out]
    return corpus


def _find_files(directory: Path) -> dict[str, Path]:
    files = sorted(file for file in directory.glob("*/*") if file.parent.name not in BENCHMARK_SPEAKERS)
    return {f"{file.parent.name}/{file.stem}": file for file in files}


def _read_clip(file: Path) -> FloatArray:
    return read_audio(file, resample=SAMPLE_RATE)[0]


def _read_table(table: Path) -> list[dict[str, str]]:
    with table.open(encoding="utf-8") as lines:
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def _load_transcribed(directory: Path) -> Iterator[LabelledClip]:
    """Clips with `text.tsv`; those that an optional `phones.tsv` lacks are aligned here."""
    texts = {row["clip"]: row["text"].lower() for row in _read_table(directory / "text.tsv")}
    known: dict[str, Alignment] = defaultdict(list)
    for row in _read_table(directory / "phones.tsv") if (directory / "phones.tsv").exists() else []:
        known[row["clip"]].append((float(row["start"]), float(row["end"]), row["phone"]))
    return _align_clips(
        {name: file for name, file in _find_files(directory).items() if name in texts}, texts.__getitem__, known
    )


def _load_filmed(directory: Path, landmarker_path: Path) -> list[LabelledClip]:
    clips, files, finer = (
        list(_load_transcribed(directory)),
        _find_files(directory),
        landmarker_path if landmarker_path.exists() else None,
    )
    return film.add_tracked_labels(clips, [files[clip.name] for clip in clips], finer)


def _load_acted(directory: Path) -> Iterator[LabelledClip]:
    """Every other clip of CREMA-D. Its names give a sentence's code; the neutral readings tell the words."""
    files = _find_files(directory)

    @cache
    def get_sentence(code: str) -> str:
        return transcribe_sentence([_read_clip(file) for name, file in files.items() if f"_{code}_NEU" in name])

    chosen = {name: file for name, file in files.items() if zlib.crc32(name.encode()) % 2}
    return _align_clips(chosen, lambda name: get_sentence(name.split("_")[1]), {})


def _align_clips(
    files: dict[str, Path], text: Callable[[str], str], known: dict[str, Alignment]
) -> Iterator[LabelledClip]:
    align = PhoneAligner()
    for name, file in files.items():
        audio = _read_clip(file)
        if alignment := known.get(name) or align(audio, text(name)):
            yield label_clip(name, audio, alignment)
