"""The per-file loop of `lipread` and `emotion`."""

from collections.abc import Callable, Iterable

from lipgate.commands._console import print_error
from lipgate_errors import LipgateError


def print_file_results(file_names: Iterable[str], process_file: Callable[[str], str]) -> int:
    """Print `process_file`'s result or error for each file. Return exit status 1 if any file failed."""
    exit_status = 0
    for file_name in file_names:
        try:
            result = process_file(file_name)
        except ImportError:  # a missing extra is a LipgateError too, but would fail every file
            raise
        except (LipgateError, OSError) as error:
            print_error(error)
            exit_status = 1
        else:
            print(result, flush=True)
    return exit_status
