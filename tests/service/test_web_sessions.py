import pytest

from lipgate_service import web_sessions
from lipgate_service.web_sessions import SessionStore

TOKENS = {"operator": "secret", "read-only": "viewer"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.json"


def sign_in(store, role="operator"):
    return store.create_cookie(role, TOKENS[role])


def sign_out(store, cookie):
    store.revoke_session(store.verify_cookie(cookie, TOKENS))


def test_restart_keeps_both_sessions_and_sign_outs(path):
    store = SessionStore(path)
    kept_cookie = sign_in(store, "read-only")
    ended_cookie = sign_in(store)
    sign_out(store, ended_cookie)
    restarted_store = SessionStore(path)
    assert restarted_store.verify_cookie(kept_cookie, TOKENS).role == "read-only"
    assert restarted_store.verify_cookie(ended_cookie, TOKENS) is None
    assert path.stat().st_mode & 0o777 == 0o600


def test_session_outlasts_a_restart_without_a_file_but_not_a_new_token():
    cookie = sign_in(SessionStore())
    assert SessionStore().verify_cookie(cookie, TOKENS)
    assert SessionStore().verify_cookie(cookie, {"operator": "renewed"}) is None


@pytest.mark.parametrize("content", [b"", b'{"operator": {"salt": "', b"{}", b"\xff"])
def test_damaged_file_revives_no_session(path, content):
    store = SessionStore(path)
    cookie = sign_in(store)
    sign_out(store, cookie)
    path.write_bytes(content)
    assert SessionStore(path).verify_cookie(cookie, TOKENS) is None


def test_too_many_sign_outs_end_the_sessions_of_that_role_only(path, monkeypatch):
    monkeypatch.setattr(web_sessions, "MAX_REVOKED_SESSIONS", 2)
    store = SessionStore(path)
    operator_cookie = sign_in(store)
    cookies = [sign_in(store, "read-only") for _ in range(4)]
    for cookie in cookies[:3]:
        sign_out(store, cookie)
    assert [store.verify_cookie(cookie, TOKENS) for cookie in cookies] == [None] * 4
    assert store.verify_cookie(operator_cookie, TOKENS)
