"""The gateway directory, which holds all of a gateway's settings, secrets and data."""

import fcntl
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from lipgate_errors import ResourceError
from lipgate_link.file_utils import write_file_atomically

DEFAULT_DIRECTORY = "lipgate-gateway"
SETTINGS_FILE_NAME = "gateway.toml"

_ROOT_UID = 0


class DirectoryLockedError(ResourceError):
    """Another process holds the lock on the gateway directory."""


class Folder:
    """The paths in a gateway directory.

    `path` defaults to `$LIPGATE_GATEWAY`, then to the working directory if it is a gateway's, then to
    `./lipgate-gateway`.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(path or os.environ.get("LIPGATE_GATEWAY") or _find_default_directory())
        self.settings_path = self.path / SETTINGS_FILE_NAME
        self.database_path = self.path / "gateway.db"
        self.token_path = self.path / "token"
        self.read_only_token_path = self.path / "read-only-token"
        self.sessions_path = self.path / "sessions.json"
        self.socket_path = self.path / "control.sock"
        self.keys_directory = self.path / "keys"
        self.pending_keys_path = self.path / "pending-keys"
        self.mosquitto_directory = self.path / "mosquitto"
        self.tls_directory = self.path / "tls"
        self.ca_certificate_path = self.tls_directory / "ca.pem"
        self.ca_key_path = self.tls_directory / "ca.key"
        self.server_certificate_path = self.tls_directory / "server.pem"
        self.server_key_path = self.tls_directory / "server.key"

    def get_key_path(self, device_name: str) -> Path:
        return self.keys_directory / f"{device_name}.key"

    def require_initialised(self) -> Self:
        """Return `self`, or raise `ResourceError` if the directory has no settings file."""
        if not self.settings_path.exists():
            raise ResourceError(
                f"no gateway in {self.path}; run `lipgate gateway init`, or name its directory with --dir"
            )
        return self

    def has_database(self) -> bool:
        return self.database_path.exists() and self.database_path.stat().st_size > 0

    def require_database(self) -> Path:
        """Return `database_path`, or raise `ResourceError` if that file is missing or empty."""
        if not self.has_database():
            raise ResourceError(f"{self.database_path} is missing or empty; `lipgate gateway restore` a backup")
        return self.database_path

    def is_read_only(self) -> bool:
        """Return whether this process cannot write the directory or its database."""
        paths = [path for path in (self.path, self.database_path) if path.exists()]
        return not all(os.access(path, os.W_OK, effective_ids=True) for path in paths)

    def make_private(self) -> None:
        """Hide the directory from other users and from Git."""
        self.path.chmod(0o700)
        write_file_atomically(self.path / ".gitignore", b"*\n")

    @contextmanager
    def hold_lock(self) -> Generator[None]:
        """Hold the exclusive right to open the database, or raise `DirectoryLockedError`. A crash releases it."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DirectoryLockedError(f"a gateway is already running in {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def run_as_owner(self) -> Generator[None]:
        """As root, switch to the directory's owner, so that the service can read the files that are created."""
        directory_stat = self.path.stat()
        original_uid = os.geteuid()
        original_gid = os.getegid()
        if original_uid != _ROOT_UID or directory_stat.st_uid == _ROOT_UID:
            yield
            return
        os.setegid(directory_stat.st_gid)
        os.seteuid(directory_stat.st_uid)
        try:
            if not all(os.access(module_path, os.R_OK, effective_ids=True) for module_path in (os.__file__, __file__)):
                os.seteuid(original_uid)  # an owner who cannot read this installation is not the service's user
            yield
        finally:
            os.seteuid(original_uid)
            os.setegid(original_gid)


def _find_default_directory() -> str:
    return "." if os.path.exists(SETTINGS_FILE_NAME) else DEFAULT_DIRECTORY
