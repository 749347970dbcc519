"""Selection and validation of the output format and paths, before any file is written."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from lipgate_edge.export.formats import EXPORT_FORMATS, ExportFormat
from lipgate_errors import InputError

_AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".webm", ".aiff", ".raw", ".pcm"}
_DEFAULT_DIRECTORY_FORMAT = "mp4"
_STDIN_DESCRIPTOR = 0


def is_directory_output(inputs: Sequence[str], output: str) -> bool:
    """Return True if `output`, the value of -o, refers to a directory."""
    return len(inputs) > 1 or output.endswith(("/", os.sep)) or (output != "-" and os.path.isdir(output))


def select_format(name: str | None, output: str, is_directory: bool) -> ExportFormat:
    """Return the format `name`, or else the one that the suffix of `output` implies. Raises InputError on conflict."""
    suffix = Path(output).suffix.lower()
    implied_format = next((candidate for candidate in EXPORT_FORMATS.values() if candidate.suffix == suffix), None)
    if is_directory:
        if output == "-" or os.path.isfile(output) or (implied_format and not os.path.isdir(output)):
            raise InputError(f"several inputs need a directory for -o, not {output}; select the format with --format")
        return EXPORT_FORMATS[name or _DEFAULT_DIRECTORY_FORMAT]
    if suffix in _AUDIO_SUFFIXES:
        raise InputError(f"-o {output} has the extension of an audio file; specify an output file such as face.mp4")
    selected_format = EXPORT_FORMATS[name] if name else implied_format
    if selected_format is None:
        suffixes = " ".join(dict.fromkeys(candidate.suffix for candidate in EXPORT_FORMATS.values()))
        raise InputError(
            f"cannot infer the format of {output!r}; pass --format, or use one of the extensions {suffixes}"
        )
    if implied_format and implied_format.suffix != selected_format.suffix:
        raise InputError(f"--format {name} does not match {output}; use the extension {selected_format.suffix}")
    return selected_format


def derive_output_paths(inputs: Sequence[str], output_directory: Path, suffix: str) -> dict[str, Path]:
    """Map each distinct input to `output_directory/<stem><suffix>`.

    Inputs that share a stem keep the subdirectories that distinguish them, and their extensions if that is not enough.
    """
    inputs_by_path = {Path(os.path.abspath("stdin" if name == "-" else name)): name for name in inputs}
    paths_by_stem: defaultdict[str, list[Path]] = defaultdict(list)
    for path in inputs_by_path:
        paths_by_stem[path.stem.casefold()].append(path)
    output_paths = {}
    for paths in paths_by_stem.values():
        common_directory = os.path.commonpath([path.parent for path in paths])
        counts_by_directory = Counter(str(path.parent).casefold() for path in paths)
        for path in paths:
            base_name = path.stem if counts_by_directory[str(path.parent).casefold()] == 1 else path.name
            output_paths[path] = output_directory / path.parent.relative_to(common_directory) / (base_name + suffix)
    return {name: output_paths[path] for path, name in inputs_by_path.items()}


def check_output_paths(output_paths: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Raise InputError if two outputs have the same path, or if an output is an input or a link to one."""
    input_ids = {_get_file_id(_STDIN_DESCRIPTOR if name == "-" else name) for name in inputs} - {None}
    seen_paths = set()
    for path in output_paths:
        if _get_file_id(path) in input_ids:
            raise InputError(f"{path} is an input and would be overwritten; choose another name or directory")
        normalised_path = os.path.abspath(path).casefold()
        if normalised_path in seen_paths:
            raise InputError(f"two outputs would both be written to {path}; rename one")
        seen_paths.add(normalised_path)


def _get_file_id(file: str | Path | int) -> tuple[int, int] | None:
    """Return the device and inode numbers of a regular file, or None for anything else."""
    if not os.path.isfile(file):
        return None
    stat_result = os.stat(file)
    return stat_result.st_dev, stat_result.st_ino
