import json

import pytest

from lipgate.cli import main


class CliRunner:
    """Runs `lipgate` in this process, and keeps the last command's `stdout` and `stderr`."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.stdout = ""
        self.stderr = ""

    def run_command(self, *arguments):
        """Assert that the command succeeds, and return its stdout, parsed as JSON Lines if `--json` was given."""
        assert self._capture_command(arguments) == 0, self.stderr
        return self.parse_json_lines() if "--json" in arguments else self.stdout

    def run_failing_command(self, *arguments):
        """Assert that the command exits with status 1, and return its stderr."""
        assert self._capture_command(arguments) == 1, self.stderr
        return self.stderr

    def parse_json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    def _capture_command(self, arguments):
        self._capsys.readouterr()
        status = main(list(map(str, arguments)))
        self.stdout, self.stderr = self._capsys.readouterr()
        return status


@pytest.fixture
def cli(capsys):
    return CliRunner(capsys)
