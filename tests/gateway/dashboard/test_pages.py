"""The dashboard in Chromium, against a running gateway."""

import re
import shutil
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from lipgate_gateway import setup
from lipgate_gateway.core.alarms import MAX_RETRY_DELAY_S
from lipgate_link.keys import Bundle
from tests.compatibility.snapshot import FIXTURES_DIRECTORY
from tests.support.browser import PHONE_VIEWPORT, fits_viewport_width, launch_chromium, open_page
from tests.support.dashboard import HTML_MARKUP, WEB_TOML, send_request
from tests.support.gateways import GatewayHarness
from tests.support.waiting import wait_until

MAX_BANNER_DELAY_MS = 12_000  # under the request timeout; on an idle machine the banner takes 2 s
ALARM_RULE_TOML = '[[announce]]\nnode = "*"\nreading = "wet"\nabove = 0.5\nto = "washer"\naudio = "leak.wav"\n'
IS_UNCOVERED_SCRIPT = """(element) => {
    const {x, y, width, height} = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser, gateway):
    with open_page(browser, gateway.daemon.web_server.url) as dashboard_page:
        yield dashboard_page


@pytest.fixture(scope="module")
def restarted_gateway(tmp_path_factory):
    """A gateway with the stored data of a site on which five witnesses accuse n2."""
    harness = GatewayHarness(tmp_path_factory.mktemp("restarted"), WEB_TOML)
    shutil.copy(FIXTURES_DIRECTORY / "gateway/gateway.db", harness.directory.database_path)
    with harness:
        yield harness


@contextmanager
def block_event_loop(gateway):
    """Make the gateway hang: it accepts connections, and answers none."""
    is_blocked = threading.Event()
    is_released = threading.Event()

    def block():
        is_blocked.set()
        is_released.wait()

    thread = threading.Thread(target=gateway.service_thread.call_function, args=[block])
    thread.start()
    is_blocked.wait()
    try:
        yield
    finally:
        is_released.set()
        thread.join()


def submit_dialog(page, button_label, submit_label=None, **field_values):
    page.get_by_role("button", name=button_label, exact=True).click()
    for name, value in field_values.items():
        page.locator(f"dialog [name={name}]").fill(value)
    page.locator("dialog").get_by_role("button", name=submit_label or button_label).click()


def test_lost_broker_connection_shows_in_the_health_check_and_the_banner(tmp_path, browser):
    with GatewayHarness(tmp_path, WEB_TOML) as gateway, open_page(browser, gateway.daemon.web_server.url) as page:
        expect(page.locator("#count")).to_contain_text("No device is enrolled yet")
        assert send_request(gateway, "/health") == (200, '{"ok":true}')
        gateway.daemon.transports.main_connection.close()
        wait_until(lambda: send_request(gateway, "/health") == (503, '{"ok":false}'), "the health check to fail")
        expect(page.locator("#error-banner")).to_contain_text("mqtt://")


def test_unplayed_alarm_shows_in_the_banner_and_stays_in_view_after_it_ends(tmp_path, browser):
    with GatewayHarness(tmp_path, WEB_TOML + ALARM_RULE_TOML) as gateway:
        gateway.enrol_device("washer", "appliance")
        sensor = gateway.add_device("drain")
        sensor.send_reading(wet=1.0)
        with open_page(browser, gateway.daemon.web_server.url, PHONE_VIEWPORT) as page:
            banner = page.locator("#error-banner")
            expect(banner).to_contain_text("alarm of drain (learning) for wet = 1 is undelivered")
            expect(banner).to_be_in_viewport(ratio=1)
            gateway.call_operation("quarantine", name="drain")
            gateway.advance_clock(MAX_RETRY_DELAY_S)
            expect(banner).to_contain_text("is blocked")
            gateway.call_operation("remove", name="drain")
            expect(page.locator("#missed-alarms")).to_contain_text("ended without being played")
            page.get_by_role("link", name="All alarms").click()
            expect(page.locator("#records .severity-error")).to_have_text(["missed", "blocked", "undelivered"])


def test_sign_in_and_sign_out(browser, gateway):
    with open_page(browser, gateway.daemon.web_server.origin) as page:
        page.get_by_label("Token").fill(gateway.daemon.web_server.token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#rows")).to_contain_text("fridge")
        cookies = page.context.cookies()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        page.context.add_cookies(cookies)
        assert page.reload().status == 401


def test_read_only_token_shows_the_fleet_without_actions(browser, gateway):
    token = setup.load_token(gateway.directory, read_only=True)
    with open_page(browser, f"{gateway.daemon.web_server.origin}/?token={token}#device=announcer") as page:
        expect(page.get_by_text("Read-only")).to_be_visible()
        expect(page.locator("#device")).to_contain_text("panel, up to normal")
        expect(page.locator("header, #device").get_by_role("button")).to_have_text(["Sign out", "✕"])


def test_evidence_is_shown_after_a_restart_and_a_manual_quarantine(browser, restarted_gateway):
    with open_page(browser, f"{restarted_gateway.daemon.web_server.url}#device=n2") as page:
        page.get_by_role("button", name="I moved it").click()
        expect(page.locator("dialog")).to_contain_text("clears its suspicion")
        page.keyboard.press("Escape")
        submit_dialog(page, "Quarantine", reason="lid is open")
        expect(page.locator(".reasons")).to_contain_text("lid is open; 5 of 5 neighbours")
        expect(page.locator(".reasons")).to_contain_text("12:31:11 (the gateway's zone)")
        expect(page.locator(".evidence").get_by_text("accuses")).to_have_count(5)
        expect(page.locator(".evidence").get_by_text("not received")).to_have_count(4)
        expect(page.locator(".accusation")).to_have_count(5)
        expect(page.locator(".witnesses")).to_contain_text("none reported")
        expect(page.locator(".witnesses")).not_to_contain_text("0.0 dB")


def test_refresh_keeps_the_focus_in_the_witness_table(browser, restarted_gateway):
    rssi_offsets = iter(range(1, 1000))

    def change_witnesses(route):
        details = route.fetch().json()
        offset = next(rssi_offsets)
        for witness in details["comdet"]["witnesses"]:
            witness["level"] = witness["usual"] + offset
            witness["accuses"] = witness["name"] == "n7" and offset > 1  # which moves it to the first row
        route.fulfill(json=details)

    with open_page(browser, f"{restarted_gateway.daemon.web_server.url}#device=n1") as page:
        table = page.locator(".witnesses")
        table.get_by_role("link", name="n6").focus()
        page.route("**/api/node?*", change_witnesses)
        expect(table.get_by_role("link").first).to_have_text("n7")
        expect(table.get_by_role("link", name="n6")).to_be_focused()
        page.keyboard.press("Tab")
        expect(page.locator(".verdicts summary").first).to_be_focused()
        page.unroute_all(behavior="ignoreErrors")


def test_times_in_a_verdict_are_in_the_named_zone_of_the_browser(browser, gateway):
    gateway.enrol_device("clock")
    gateway.call_operation("quarantine", name="clock", reason="wrong since 2027-01-08 12:00:00-05:00")
    with open_page(browser, f"{gateway.daemon.web_server.url}#device=clock", timezone_id="Asia/Tokyo") as page:
        expect(page.locator(".reasons")).to_contain_text("since 9 Jan, 02:00:00 GMT+9")
        expect(page.locator(".verdicts time")).to_contain_text("GMT+9")
    gateway.call_operation("remove", name="clock")
    assert re.fullmatch(r"[\d-]{10} [\d:]{8}[+-]\d\d:\d\d", gateway.runtime._format_local_time(gateway.now))


def test_hang_shows_a_banner_that_covers_nothing_and_no_stale_device(browser, gateway):
    with open_page(browser, f"{gateway.daemon.web_server.url}#device=fridge", PHONE_VIEWPORT) as page:
        panel = page.locator("#device")
        expect(panel.get_by_role("button", name="Remove")).to_be_visible()
        with block_event_loop(gateway):
            page.evaluate("location.hash = 'device=announcer'")
            expect(page.locator("#error-banner")).to_contain_text("does not answer", timeout=MAX_BANNER_DELAY_MS)
            expect(panel).to_have_text("announcer✕Loading…")
            for element in panel.locator("h2"), panel.get_by_role("button", name="Close"):
                page.wait_for_function(IS_UNCOVERED_SCRIPT, arg=element.element_handle())
        expect(panel).to_contain_text("panel, up to normal")
        expect(page.locator("#error-banner")).to_be_hidden()


def test_audio_log_is_filtered_by_appliance(page):
    page.get_by_role("link", name="Audio log").click()
    page.get_by_label("Only this device").fill("pane")
    expect(page.locator("#records")).to_contain_text("No entry is for “pane”")
    page.get_by_label("Only this device").fill("panel")
    expect(page.locator("#records .speech")).to_have_count(2)


def test_groups_are_split_only_at_commas(page, gateway):
    page.get_by_role("button", name="Enrol").click()
    page.get_by_label("Kind", exact=False).locator("visible=true").select_option("appliance")
    page.locator("dialog [name=name]").fill("lobby")
    page.get_by_label("Groups").fill("lifts, ground floor")
    page.keyboard.press("Enter")
    expect(page.locator("dialog [role=alert]")).to_contain_text("group 'ground floor' must be")
    page.get_by_label("Groups").fill("lifts, ground-floor,")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#device .status")).to_contain_text("in lifts, ground-floor")
    gateway.call_operation("remove", name="lobby")


def test_markup_from_devices_is_shown_as_text_in_every_view(page):
    def assert_markup_is_text(selector):
        expect(page.locator(selector)).to_contain_text(HTML_MARKUP)
        assert page.locator("img").count() == 1  # the logo

    page.locator("#rows").get_by_role("link", name="fridge").click()
    assert_markup_is_text("#device figure")
    page.locator("#rows").get_by_role("link", name="z:").click()
    assert_markup_is_text("#device h2")
    page.get_by_role("link", name="Audit trail").click()
    expect(page.locator("#records")).to_contain_text("enrolled node fridge")
    page.get_by_role("link", name="Appliances").click()
    assert_markup_is_text("#appliances .fault")
    expect(page.locator("#appliances")).to_contain_text("needs attention")
    page.get_by_role("link", name="Audio log").click()
    expect(page.locator("#records")).to_contain_text("only up to priority normal")
    assert_markup_is_text("#records")
    with page.expect_download() as download:
        page.locator("#log-csv").click()
    assert "announcer" in download.value.path().read_text("utf-8-sig")


def test_node_lifecycle_from_enrolment_to_removal(page, gateway):
    panel = page.locator("#device")
    key_path = gateway.directory.get_key_path("boiler")

    submit_dialog(page, "Enrol", name="fridge", room="cellar", x="3", y="4")
    expect(page.locator("dialog [role=alert]")).to_contain_text("already enrolled")
    page.locator("dialog [name=name]").fill("boiler")
    page.keyboard.press("Enter")
    expect(page.locator("dialog code")).to_have_text(str(key_path))
    page.get_by_role("button", name="Done").click()
    expect(panel).to_be_focused()
    row = gateway.get_row("boiler")
    assert (row["room"], row["place"]) == ("cellar", [3, 4, 0])

    submit_dialog(page, "Grant", to="panel")
    expect(panel).to_contain_text("panel, up to normal")
    expect(panel.get_by_role("button", name="Grant")).to_be_focused()
    submit_dialog(page, "Revoke")
    expect(panel).to_contain_text("Nowhere")

    submit_dialog(page, "Quarantine", reason="lid is open")
    expect(panel.locator(".reasons")).to_have_text("by an operator: lid is open")
    expect(page.locator("#rows tr").first).to_contain_text("boiler")
    expect(panel.get_by_role("button", name="Release")).to_be_focused()
    submit_dialog(page, "Release")
    expect(panel.locator(".status")).to_contain_text("learning")

    submit_dialog(page, "I moved it", "Save", room="attic", x="9")
    expect(panel.locator(".status")).to_contain_text("attic")
    assert gateway.get_row("boiler")["place"] == [9, 4, 0]

    old_key = Bundle.load(key_path).key
    submit_dialog(page, "New key")
    page.get_by_role("button", name="Done").click()
    assert Bundle.load(key_path).key != old_key
    expect(panel.get_by_role("button", name="New key")).to_be_focused()

    submit_dialog(page, "Remove")
    expect(panel).to_be_hidden()
    expect(page.get_by_role("button", name="Enrol")).to_be_focused()
    assert "boiler" not in gateway.runtime.registry


def test_thousand_nodes_are_usable_on_a_phone(tmp_path, browser):
    devices = [
        {"name": f"n{index}", "floor": str(index // 500), "place": (index % 25, index % 500 // 25, 0)}
        for index in range(1000)
    ]
    with GatewayHarness(tmp_path, WEB_TOML) as gateway:
        gateway.call_operation("enrol", devices=devices)
        gateway.call_operation("quarantine", name="n777")
        with open_page(browser, gateway.daemon.web_server.url, PHONE_VIEWPORT) as page:
            expect(page.locator("#count")).to_have_text("1 to 50 of 1,000")
            expect(page.locator("#rows tr").first).to_contain_text("n777")
            expect(page.locator(".node")).to_have_count(500)
            expect(page.locator(".node.quarantined .name")).to_be_visible()
            page.get_by_role("button", name="Next").click()
            expect(page.locator("#rows tr").first).to_contain_text("n49")
            assert fits_viewport_width(page)

            page.get_by_label("Find a name or room").fill("N123")
            expect(page.locator("#count")).to_have_text("1 to 1 of 1")
            page.locator(".node:not(.dimmed) .marker").click()
            expect(page.locator("#device h2")).to_have_text("n123")
            page.get_by_role("button", name="Close").click()

            page.get_by_role("link", name="Audit trail").click()
            page.get_by_role("button", name="Older").click()
            expect(page.locator("#records")).to_contain_text("enrolled node n930")
            assert fits_viewport_width(page)
