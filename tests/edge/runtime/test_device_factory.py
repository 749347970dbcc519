import time
from concurrent.futures import ThreadPoolExecutor

from lipgate_edge.devices import browser
from lipgate_edge.runtime.device_factory import DeviceFactory
from lipgate_edge.settings import EdgeSettings


def test_concurrent_threads_share_one_browser(monkeypatch):
    def create_browser_slowly(*_args, **_kwargs):
        time.sleep(0.05)
        return object()

    monkeypatch.setattr(browser, "Browser", create_browser_slowly)
    factory = DeviceFactory(EdgeSettings())
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: factory.browser, range(2))
    assert first is second
