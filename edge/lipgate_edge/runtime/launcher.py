"""Start-up of `lipgate edge`. The main thread shows the first frame, and then another thread loads the service."""

import signal
import threading
import time

from lipgate_edge.face import Face
from lipgate_edge.runtime.device_factory import DeviceFactory
from lipgate_edge.runtime.events import EventListener
from lipgate_edge.settings import EdgeSettings
from lipgate_link.keys import Bundle

FIRST_FRAME_TIMEOUT_S = 5.0  # after this, the service starts although the screen is blocked
_FIRST_FRAME_POLL_INTERVAL_S = 0.01


def launch_appliance(settings: EdgeSettings, bundle: Bundle, on_event: EventListener) -> None:
    """Run until SIGINT, SIGTERM or the closing of the window. Re-raises a failure of the service thread."""
    factory = DeviceFactory(settings)
    stop_event = threading.Event()
    face: Face | None = None
    failure: BaseException | None = None

    def is_first_frame_pending() -> bool:
        return settings.screen.kind != "none" and (face is None or face.frame_count == 0)

    def run_service_thread() -> None:
        nonlocal failure
        deadline = time.monotonic() + FIRST_FRAME_TIMEOUT_S
        while is_first_frame_pending() and time.monotonic() < deadline:
            if stop_event.wait(_FIRST_FRAME_POLL_INTERVAL_S):
                return
        try:
            from lipgate_edge.runtime.service import run_service  # slow to import

            run_service(factory, bundle, lambda: face, stop_event, on_event)
        except BaseException as error:
            failure = error
        finally:
            stop_event.set()

    def handle_signal(*_: object) -> None:
        # The interrupted main thread may hold the event's lock, so calling `set` here could deadlock.
        threading.Thread(target=stop_event.set).start()

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    service_thread = threading.Thread(target=run_service_thread, name="service", daemon=True)
    service_thread.start()
    try:
        if screen := factory.create_screen(on_quit=stop_event.set):
            face = factory.create_face(screen)
            face.run(stop_event)
        stop_event.wait()
    finally:
        stop_event.set()
        service_thread.join()
    if failure:
        raise failure
