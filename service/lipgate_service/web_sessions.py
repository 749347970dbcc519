"""Browser sessions: signed cookies that outlast a restart, and the record of those that were signed out."""

import hmac
import logging
import os
import secrets
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import field

MAX_REVOKED_SESSIONS = 1000  # of each role; one more sign-out ends all of that role's sessions
SALT_BYTES = 24
SESSION_ID_BYTES = 12

Role = Literal["operator", "read-only"]

logger = logging.getLogger(__name__)


class Session(NamedTuple):
    role: Role
    id: str


class _RoleState(msgspec.Struct):
    salt: str = field(name="salt", default="")
    revoked_ids: set[str] = field(name="revoked", default_factory=set)


class SessionStore:
    """Issues and verifies cookies. Each is signed with its role's token, so a new token ends that role's sessions.

    With `path`, sign-outs are stored there with a random salt, so losing the file ends every session and revives none.
    Without it they last until the process ends. `outlives_token` signs with the salt alone, and needs `path`.
    """

    def __init__(self, path: Path | None = None, *, outlives_token: bool = False) -> None:
        if outlives_token and path is None:
            raise ValueError("outlives_token needs a path")
        self._path = path
        self._outlives_token = outlives_token
        self._write_lock = threading.Lock()
        self._states: dict[Role, _RoleState] = defaultdict(_RoleState)
        if path:
            try:
                stored_states = msgspec.json.decode(path.read_bytes(), type=dict[Role, _RoleState])
                self._states = {"operator": stored_states["operator"], "read-only": stored_states["read-only"]}
            except OSError, ValueError, KeyError:
                self._states = {"operator": _create_role_state(), "read-only": _create_role_state()}
                self._write_states()

    def create_cookie(self, role: Role, token: str) -> str:
        """Return the cookie of a new session."""
        return self._sign_session(Session(role, secrets.token_hex(SESSION_ID_BYTES)), token)

    def verify_cookie(self, cookie: str, tokens: dict[Role, str]) -> Session | None:
        """Return the session of `cookie`, or None if it is invalid or signed out."""
        session_id = cookie.partition(".")[0]
        for role, token in tokens.items():
            session = Session(role, session_id)
            if is_equal_secret(cookie, self._sign_session(session, token)):
                return None if session_id in self._states[role].revoked_ids else session
        return None

    def revoke_session(self, session: Session) -> None:
        """End `session`. This blocks until the change is on disk, and may be called from any thread."""
        with self._write_lock:
            self._states[session.role].revoked_ids.add(session.id)
            if len(self._states[session.role].revoked_ids) > MAX_REVOKED_SESSIONS:
                self._states[session.role] = _create_role_state()
            self._write_states()

    def _sign_session(self, session: Session, token: str) -> str:
        key = self._states[session.role].salt + ("" if self._outlives_token else token)
        message = f"{session.role}.{session.id}".encode(errors="replace")
        return f"{session.id}.{hmac.new(key.encode(), message, 'sha256').hexdigest()}"

    def _write_states(self) -> None:
        """Write in place: a partial file is invalid, which ends every session at the next start."""
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(msgspec.json.encode(self._states))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            logger.warning("cannot store the browser sessions in %s: %s", self._path, error.strerror)
            with suppress(OSError):
                self._path.unlink()


def is_equal_secret(received: str, expected: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode(errors="replace"))


def _create_role_state() -> _RoleState:
    return _RoleState(secrets.token_urlsafe(SALT_BYTES))
