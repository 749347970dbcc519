import logging
import signal

import pytest
from hypothesis import settings

from tests.support.programs import compile_lipgate

compile_lipgate()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored. Subprocesses would inherit that, and tests stop them with SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Keep the spools of `lipgate node` out of the user's home directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        monkeypatch.delenv("STATE_DIRECTORY", raising=False)
        yield


@pytest.fixture(autouse=True)
def reset_logging():
    """A command that runs in this process sets log levels, and adds a handler for a stream that its test closes."""
    yield
    for handler in list(logging.root.handlers):
        if type(handler) is logging.StreamHandler:
            logging.root.removeHandler(handler)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith("lipgate") and isinstance(logger, logging.Logger) and logger.level:
            logger.setLevel(logging.NOTSET)
