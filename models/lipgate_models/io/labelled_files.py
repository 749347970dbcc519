"""A user's training data: a directory with one subdirectory of files for each label."""

import unicodedata
from collections.abc import Set
from pathlib import Path

from lipgate_errors import InputError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".heic", ".avif", ".bmp", ".tif", ".tiff", ".thm"}
_NON_MEDIA_SUFFIXES = {".txt", ".md", ".json", ".csv", ".tsv", ".db", ".ini", ".xmp", ".aae", ".npz"}
_MACOS_ICON_FILENAME = "Icon\r"
_MIN_LABEL_COUNT = 2


def find_labelled_files(
    directory: Path, label_type: str, excluded_suffixes: Set[str] = frozenset()
) -> dict[str, list[Path]]:
    """Return the sorted files of each label, without hidden files, metadata files and `excluded_suffixes`.

    Raises `InputError` for a label without files, or for fewer than two labels. `label_type`, such as "word", is used
    in the error messages.
    """
    expected_layout = f"one subdirectory of clips for each {label_type}"
    if not directory.is_dir():
        raise NotADirectoryError(f"{directory} is not a directory; expected a directory with {expected_layout}")
    ignored_suffixes = {*_NON_MEDIA_SUFFIXES, *excluded_suffixes}
    paths_by_label = {}
    for label_directory in sorted(directory.iterdir()):
        if not label_directory.is_dir() or label_directory.name.startswith((".", "__")):
            continue
        paths = [
            path
            for path in sorted(label_directory.rglob("[!.]*"))
            if path.is_file() and path.name != _MACOS_ICON_FILENAME and path.suffix.lower() not in ignored_suffixes
        ]
        if not paths:
            raise InputError(f"{label_directory} contains no clips; add some, or remove the directory")
        paths_by_label[unicodedata.normalize("NFC", label_directory.name)] = paths
    if len(paths_by_label) < _MIN_LABEL_COUNT:
        raise InputError(f"{directory} must contain {expected_layout}, and at least two such subdirectories")
    return paths_by_label
