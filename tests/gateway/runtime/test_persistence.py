"""What survives a crash, a failing disk and a shutdown."""

import itertools
import random
import resource
import shutil
import signal
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.folder import Folder
from lipgate_gateway.runtime import RuntimeObserver
from tests.support.gateways import (
    GatewayHarness,
    create_gateway_directory,
    enrol_nodes,
    get_states,
    start_gateway_process,
)
from tests.support.waiting import wait_until


def test_confirmed_commands_survive_sigkill(tmp_path):
    directory = create_gateway_directory(tmp_path / "site")
    rng = random.Random(1)
    indices = itertools.count()
    valid_states = {}  # by name: the states that are valid after a crash; None means not enrolled

    def send_commands(stop_event):
        while not stop_event.is_set():
            index = next(indices)
            name = f"n{index}"
            steps = [
                ("enrol", {"devices": [{"name": name}]}, "learning"),
                ("quarantine", {"name": name}, "quarantined"),
            ]
            valid_states[name] = {None}
            for operation, arguments, state in [*steps, ("remove", {"name": name}, None)][: index % 3 + 1]:
                valid_states[name].add(state)
                try:
                    call_operation(directory, operation, **arguments)
                except OSError:
                    return
                valid_states[name] = {state}

    for _ in range(3):
        process = start_gateway_process(directory)
        stop_event = threading.Event()
        min_count = len(valid_states) + 6
        command_thread = threading.Thread(target=send_commands, args=[stop_event])
        command_thread.start()
        wait_until(lambda min_count=min_count: len(valid_states) >= min_count, "more commands to be sent")
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        stop_event.set()
        process.communicate()
        command_thread.join()
        states = get_states(directory)
        assert [name for name in valid_states if states.get(name) not in valid_states[name]] == []
    assert {"learning", "quarantined"} <= set(states.values())


def test_baselines_and_verdicts_are_stored_without_a_clean_shutdown(tmp_path):
    def get_state_after_power_cut():
        copy = Folder(tmp_path / f"copy{next(copy_indices)}")
        copy.path.mkdir()
        shutil.copy(gateway.directory.settings_path, copy.settings_path)
        with closing(sqlite3.connect(gateway.directory.database_path)) as connection:
            connection.execute("VACUUM INTO ?", [str(copy.database_path)])
        return get_states(copy)["node"]

    class QuarantineProbe(RuntimeObserver):
        def on_audit_record(self, record):
            with closing(sqlite3.connect(gateway.directory.database_path)) as connection:
                stored_when_reported.extend(connection.execute("SELECT name FROM quarantines"))

    copy_indices = itertools.count()
    stored_when_reported = []
    with GatewayHarness(tmp_path / "site", "storage.flush_seconds = 9999", round_seconds=1) as gateway:
        gateway.finish_learning(gateway.add_device("node"))
        wait_until(lambda: get_state_after_power_cut() == "unwitnessed", "the baseline to be stored")
        gateway.runtime.observers.append(QuarantineProbe())
        gateway.service_thread.call_function(
            lambda: gateway.runtime.apply_output(gateway.runtime.engine.quarantine_device("node", gateway.now))
        )
        assert wait_until(lambda: stored_when_reported, "the verdict to be reported") == [("node",)]


def test_write_failure_is_reported_and_quarantine_still_applies(tmp_path):
    directory = create_gateway_directory(tmp_path / "site", "storage.flush_seconds = 0.1")
    enrol_nodes(directory, "node")
    process = start_gateway_process(directory)
    try:
        original_limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
        with pytest.raises(ValueError, match="quarantined for now, but a restart would end that"):
            call_operation(directory, "quarantine", name="node")
        for operation, arguments in (("release", {"name": "node"}), ("enrol", {"devices": [{"name": "new"}]})):
            with pytest.raises(ValueError, match="free space"):
                call_operation(directory, operation, **arguments)
        assert get_states(directory) == {"node": "quarantined"}
        assert "free space" in call_operation(directory, "status")["problems"][0]
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, original_limits)
        wait_until(lambda: not call_operation(directory, "status")["problems"], "storage to recover")
    finally:
        process.kill()
    assert "free space" in process.communicate()[1]
    assert get_states(directory) == {"node": "quarantined"}


def test_sigterm_shuts_down_cleanly(tmp_path):
    directory = create_gateway_directory(tmp_path / "site", "web.enabled = true")
    process = start_gateway_process(directory)
    process.send_signal(signal.SIGTERM)
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0 and "Traceback" not in stderr and not directory.socket_path.exists()
    assert directory.token_path.read_text().strip() not in stdout + stderr
