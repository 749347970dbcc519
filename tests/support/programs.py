"""External programs that tests and benchmarks start."""

import compileall
import os
import shutil
from pathlib import Path

import pytest


def compile_lipgate():
    """Write bytecode, as an installation does: under PYTHONDONTWRITEBYTECODE every subprocess would recompile."""
    repository_root = Path(__file__).parents[2]
    for package_directory in repository_root / "lipgate", *repository_root.glob("*/lipgate_*"):
        compileall.compile_dir(package_directory, quiet=2)


def skip_or_fail(requirement):
    """Skip the test for a missing `requirement`, or fail it if LIPGATE_NO_SKIP is set."""
    message = f"needs {requirement}"
    if os.environ.get("LIPGATE_NO_SKIP"):
        pytest.fail(message)
    pytest.skip(message)


def require_program(name):
    """Return the path of the executable `name`; skip or fail the test if it is not installed."""
    return shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin") or skip_or_fail(name)
