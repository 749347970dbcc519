import socket

from lipgate_service.systemd import SystemdWatchdog, notify_systemd


def test_states_and_rate_limited_keepalives_reach_notify_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    monkeypatch.setenv("WATCHDOG_USEC", "3000000000")
    monkeypatch.delenv("WATCHDOG_PID", raising=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind("notify")
        watchdog = SystemdWatchdog()
        watchdog.send_keepalive()
        watchdog.send_keepalive()
        notify_systemd("READY=1", "STATUS=a\nb")
        assert notify_socket.recv(99) == b"WATCHDOG=1"
        assert notify_socket.recv(99) == b"READY=1\nSTATUS=a b"
