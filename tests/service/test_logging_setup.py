import logging

from lipgate_service.logging_setup import LogThrottle, configure_logging


def test_untrusted_text_cannot_forge_a_log_line(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("JOURNAL_STREAM", "1:2")
    configure_logging("warning")
    logging.getLogger("lipgate_gateway.example").warning("node %s", "é\n<0>forged\x1b[2J")
    assert capsys.readouterr().err == "<4>node é\\n<0>forged\\x1b[2J\n"


def test_throttle_allows_each_key_once_per_interval():
    times = iter([0, 1, 2, 61])
    throttle = LogThrottle(60, lambda: next(times))
    assert [throttle.should_log(key) for key in "aaba"] == [True, False, True, True]
