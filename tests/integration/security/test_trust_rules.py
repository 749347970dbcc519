"""No violation of a trust rule causes audio or mouth motion, through the real gateway engine and playback."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from lipgate_edge.playback.lip_animator import LipAnimator
from lipgate_gateway.comdet import IntruderAlarm, TrustStateChanged
from lipgate_gateway.core.events import StreamEnded
from lipgate_link.keys import KEY_BYTES, Bundle
from lipgate_link.protocol.clock import to_tick
from lipgate_link.protocol.codec import encode_message
from lipgate_link.protocol.header import PacketKind, get_session_address
from lipgate_link.protocol.messages import MAX_CHUNK_BYTES, AudioChunk, LeaseRenewal, StreamStart
from lipgate_link.protocol.reasons import ReasonCode
from lipgate_link.protocol.session import NONCE_PAIR_BYTES, SessionCipher
from tests.support.site import (
    SAMPLE_RATE_HZ,
    VirtualSite,
    deliver_unchanged,
    drop_all_packets,
    generate_tone,
    get_packet_kind,
)
from tests.support.speech import encode_pcm, load_speech

SPEECH_PCM = encode_pcm(load_speech()[:SAMPLE_RATE_HZ])
SPEECH_KINDS = (PacketKind.START, PacketKind.AUDIO, PacketKind.LEASE_RENEWAL)
DIRECTIONS = ["up", "down"]
OTHER_KEY = bytes(KEY_BYTES)
MIN_SPEECH_MOTION = 0.1
MAX_SILENCE_MOTION = 0.05
CUT_DEADLINE_S = 0.2
LEASE_DEADLINE_S = 1.0


@pytest.fixture
def site():
    return VirtualSite(lip_animator=LipAnimator())


def play_speech(site, **options):
    """Return the result and the reason code."""
    return site.wait_for_outcome_code(site.start_speech(SPEECH_PCM, **options))


def assert_not_played(site, **options):
    result, _ = play_speech(site, **options)
    assert result != "played"


def assert_refused(site, reason_code, reason, **options):
    speech = site.start_speech(SPEECH_PCM, **options)
    assert site.wait_for_outcome_code(speech) == ("refused", reason_code)
    assert site.wait_for_outcome(speech) == ("refused", reason)


def assert_no_output(site, appliance=None):
    site.run_for(2)
    appliance = appliance or site.lobby
    assert appliance.last_audio_time is None
    assert appliance.last_motion_time is None
    assert appliance.max_motion == 0


def assert_valid_speech_still_plays(site):
    site.intercept = deliver_unchanged
    assert site.wait_for_outcome(site.start_speech(SPEECH_PCM)) == ("played", "")
    assert site.lobby.max_motion > MIN_SPEECH_MOTION
    assert not site.get_events(TrustStateChanged)


def record_speech(site):
    """Play speech once, clear the appliance's output record, and return all packets so far."""
    assert play_speech(site) == ("played", "")
    site.run_for(0.2)
    site.lobby.last_audio_time = None
    site.lobby.last_motion_time = None
    site.lobby.max_motion = 0
    return list(site.recorded_packets)


def test_verified_speech_plays_unchanged_and_moves_the_mouth(site):
    assert site.wait_for_outcome(site.start_speech(SPEECH_PCM, caption="欢迎")) == ("played", "")
    sent_samples = np.trim_zeros(np.frombuffer(SPEECH_PCM, "<i2") / 32768)
    assert np.allclose(np.trim_zeros(site.lobby.played_audio), sent_samples, atol=1e-3)
    assert site.lobby.max_motion > MIN_SPEECH_MOTION
    assert site.get_events(StreamEnded) == [StreamEnded("assistant", "lobby", "played", "", "normal", "欢迎", 1.0)]


def test_audio_and_caption_are_encrypted(site):
    play_speech(site, caption="third floor")
    traffic = b"".join(packet.data for packet in site.recorded_packets)
    assert b"third floor" not in traffic
    assert SPEECH_PCM[16000:16016] not in traffic


def test_sender_with_wrong_key_cannot_join_or_speak(site):
    impostor = site.boot_device(Bundle("assistant", "voice", OTHER_KEY))
    site.run_for(3)
    assert not impostor.is_joined
    assert_not_played(site, sender=impostor)
    assert_no_output(site)
    assert {alarm.node for alarm in site.get_events(IntruderAlarm)} == {"assistant"}
    assert_valid_speech_still_plays(site)


@pytest.mark.parametrize(("direction", "device_name"), [("up", "assistant"), ("down", "lobby")])
def test_stream_forged_under_a_live_session_header_is_refused(site, direction, device_name):
    """The second case publishes directly to the appliance's topic."""
    forger = SessionCipher(OTHER_KEY, device_name, bytes(NONCE_PAIR_BYTES), is_gateway=direction == "down")
    forger.address = get_session_address(site.get_recorded_packets(direction, device_name)[-1])
    forger.send_counter = 1 << 31
    echo = to_tick(site.now if direction == "up" else site.lobby.now)
    chunk = AudioChunk(1, echo, 0, SPEECH_PCM[:MAX_CHUNK_BYTES])
    for message in StreamStart(1, echo, "lobby", SAMPLE_RATE_HZ), chunk, LeaseRenewal(1, echo, chunk.end_offset, True):
        site.inject_packet(direction, device_name, forger.encrypt_packet(message.kind, encode_message(message)))
    assert_no_output(site)
    if direction == "up":
        (refusal,) = site.get_events(StreamEnded)
        assert (refusal.result, refusal.is_authentic, refusal.reason_code) == ("refused", False, ReasonCode.FORGED)
    else:
        assert site.lobby.reports[-1]["reason"].startswith("forged")
    assert_valid_speech_still_plays(site)  # the forged counter did not advance the replay window


def test_appliance_ignores_raw_audio_and_packets_that_bypass_the_gateway(site):
    def reroute_to_appliance(direction, _device_name, packet):
        if direction == "up" and get_packet_kind(packet) in SPEECH_KINDS:
            site.inject_packet("down", "lobby", packet)
            return []
        return [(0, packet)]

    site.intercept = reroute_to_appliance
    site.inject_packet("down", "lobby", SPEECH_PCM[:MAX_CHUNK_BYTES])
    assert_not_played(site)
    assert_no_output(site)
    assert_valid_speech_still_plays(site)


@pytest.mark.parametrize("attacked_direction", DIRECTIONS)
@pytest.mark.parametrize("byte_index", [0, 1, 5, 6, 10, 11, 25, -1])
def test_modified_audio_packets_are_dropped(site, attacked_direction, byte_index):
    def flip_bit(direction, _device_name, packet):
        modified = bytearray(packet)
        if direction == attacked_direction and get_packet_kind(packet) == PacketKind.AUDIO:
            modified[byte_index] ^= 1
        return [(0, bytes(modified))]

    site.intercept = flip_bit
    speech = site.start_speech(SPEECH_PCM)
    assert site.wait_for_outcome(speech) == ("cut", "100.0% of the audio was lost on the way")
    assert site.wait_for_outcome_code(speech) == ("cut", ReasonCode.AUDIO_LOST)
    assert site.lobby.last_audio_time is None
    assert site.lobby.max_motion < MAX_SILENCE_MOTION
    assert_valid_speech_still_plays(site)


@pytest.mark.parametrize(
    "restarted", [(), ("gateway",), ("appliance",), ("sender",), ("gateway", "appliance", "sender")]
)
@pytest.mark.parametrize("has_rejoined", [False, True])
def test_replay_of_all_traffic_including_handshakes_is_refused(site, restarted, has_rejoined):
    recorded_packets = record_speech(site)
    if "gateway" in restarted:
        site.restart_gateway()
    if "appliance" in restarted:
        site.power_off(site.lobby)
        site.lobby = site.boot_device(site.get_bundle("lobby"), LipAnimator())
    if "sender" in restarted:
        site.power_off(site.assistant)
        site.assistant = site.boot_device(site.get_bundle("assistant"))
    if has_rejoined:
        site.run_for(2)
    for packet in recorded_packets:
        site.inject_packet(*packet)
    assert_no_output(site)
    original, replayed = site.get_events(StreamEnded)
    assert original.reason == ""
    assert replayed.reason_code in (ReasonCode.REPLAYED, ReasonCode.UNKNOWN_SESSION)
    assert_valid_speech_still_plays(site)


def test_duplicated_packets_play_once(site):
    site.intercept = lambda _direction, _device_name, packet: [(0, packet), (0, packet), (0.5, packet)]
    assert site.wait_for_outcome(site.start_speech(generate_tone(1))) == ("played", "")
    site.run_for(2)
    assert site.lobby.audible_seconds == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("attacked_direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("delay", "expected_outcome"),
    [
        (1.0, ("refused", ReasonCode.DELAYED)),
        (2.5, ("refused", ReasonCode.DELAYED)),
        (20, ("cut", ReasonCode.CONNECTION_LOST)),
    ],
)
def test_delayed_stream_is_not_played(site, attacked_direction, delay, expected_outcome):
    def delay_speech(direction, _device_name, packet):
        is_attacked = direction == attacked_direction and get_packet_kind(packet) in SPEECH_KINDS
        return [(delay if is_attacked else 0, packet)]

    site.intercept = delay_speech
    assert play_speech(site) == expected_outcome
    site.run_for(delay)
    assert_no_output(site)
    assert_valid_speech_still_plays(site)


@pytest.mark.parametrize("attacked_direction", DIRECTIONS)
def test_slowly_growing_delay_is_not_mistaken_for_clock_drift(site, attacked_direction):
    start_time = site.now

    def ramp_delay(direction, _device_name, packet):
        delay = min(1.2, (site.now - start_time) / 50)
        return [(delay if direction == attacked_direction else 0, packet)]

    site.intercept = ramp_delay
    site.run_for(70, step=0.1)
    assert_not_played(site)
    assert_no_output(site)


def test_stream_for_another_appliance_is_not_played(site):
    def copy_to_washer(_direction, _device_name, packet):
        site.inject_packet("down", "washer", packet)
        return [(0, packet)]

    washer = site.add_device("washer", "appliance", lip_animator=LipAnimator())
    site.intercept = copy_to_washer
    site.run_for(0.1)
    assert play_speech(site) == ("played", "")
    assert_refused(site, ReasonCode.NO_GRANT, "assistant has no grant to speak on washer", target="washer")
    assert_no_output(site, washer)


def test_enrolment_grants_no_speech(site):
    sender = site.add_device("ungranted", "voice", unwitnessed=True)
    site.run_for(0.1)
    assert_refused(site, ReasonCode.NO_GRANT, "ungranted has no grant to speak on lobby", sender=sender)
    assert_no_output(site)


def test_priority_above_grant_is_refused(site):
    reason = "assistant may speak on lobby only up to priority normal"
    assert_refused(site, ReasonCode.PRIORITY_NOT_GRANTED, reason, priority="urgent")
    assert_no_output(site)


def test_sender_without_witnesses_is_refused_unless_enrolled_as_unwitnessed(site):
    sender = site.add_device("wired", "voice", grants={"*": "normal"})
    site.run_for(0.1)
    assert play_speech(site, sender=sender) == ("refused", ReasonCode.UNWITNESSED)
    assert_no_output(site)


def test_node_with_late_messages_is_refused():
    def delay_beacons(_direction, _device_name, packet):
        return [(0.5 if get_packet_kind(packet) == PacketKind.BEACON else 0, packet)]

    site = VirtualSite(lip_animator=LipAnimator(), round_seconds=0.1)
    node = site.add_device("door", "node", grants={"*": "normal"}, unwitnessed=True)
    site.run_for(3)
    site.intercept = delay_beacons
    site.run_for(5)
    assert play_speech(site, sender=node) == ("refused", ReasonCode.LATE_MESSAGES)
    assert_no_output(site)


def test_learning_node_is_refused(site):
    node = site.add_device("door", "node", grants={"*": "normal"}, unwitnessed=True)
    site.run_for(0.1)
    assert_refused(site, ReasonCode.LEARNING, "door is learning", sender=node)
    site.apply_step(site.gateway.play_announcement("lobby", SPEECH_PCM, SAMPLE_RATE_HZ, site.now, source="door"))
    assert site.get_events(StreamEnded)[-1].reason == "door is learning"
    assert_no_output(site)


@pytest.mark.parametrize("later_event", ["none", "reboot", "gateway restart", "new key"])
def test_quarantined_sender_stays_refused(site, later_event):
    site.apply_step(site.gateway.quarantine_device("assistant", site.now))
    if later_event == "gateway restart":
        site.restart_gateway()
    if later_event == "new key":
        site.apply_step(site.gateway.enrol_device(replace(site.gateway.registry["assistant"], key=OTHER_KEY)))
    if later_event in ("reboot", "new key"):
        site.assistant = site.boot_device(site.get_bundle("assistant"))
    site.run_for(2)
    assert_refused(site, ReasonCode.QUARANTINED, "assistant is quarantined")
    site.assistant.endpoint.set_face_state("lobby", "thinking", site.assistant.now)
    assert_no_output(site)
    assert not site.get_recorded_packets("down", kind=PacketKind.FACE_STATE)


@pytest.mark.parametrize(("duration", "is_last"), [(2.5, True), (20, False)], ids=["fully sent", "open"])
@pytest.mark.parametrize(
    ("drops_cut", "delays_renewals", "deadline"),
    [(False, False, CUT_DEADLINE_S), (True, False, LEASE_DEADLINE_S), (True, True, LEASE_DEADLINE_S)],
)
def test_quarantine_stops_playback_including_buffered_audio(duration, is_last, drops_cut, delays_renewals, deadline):
    renewal_numbers = itertools.count(1)

    def attack_cut(direction, _device_name, packet):
        kind = get_packet_kind(packet)
        if delays_renewals and direction == "down" and kind == PacketKind.LEASE_RENEWAL:
            return [(0.3 * next(renewal_numbers), packet)]
        return [] if drops_cut and kind == PacketKind.CUT else [(0, packet)]

    site = VirtualSite()
    speech = site.start_speech(generate_tone(duration), is_last=is_last)
    site.run_for(0.5)
    site.intercept = attack_cut
    site.run_for(0.42)
    assert site.lobby.last_audio_time > site.now
    quarantine_time = site.now
    events, packets = site.gateway.quarantine_device("assistant", site.now)
    assert [type(event) for event in events] == [TrustStateChanged, StreamEnded]
    site.apply_step((events, packets))
    assert site.wait_for_outcome(speech) == ("cut", "assistant is quarantined")
    site.run_for(3)
    assert 0 < site.lobby.last_audio_time - quarantine_time <= deadline
    assert site.lobby.last_motion_time - quarantine_time <= deadline


@pytest.mark.parametrize("action", ["remove sender", "rotate key", "revoke grant", "quarantine appliance"])
def test_operator_action_cuts_speech_immediately(action):
    site = VirtualSite()
    site.start_speech(generate_tone(5))
    site.run_for(0.5)
    action_time = site.now
    record = site.gateway.registry["assistant"]
    match action:
        case "remove sender":
            site.apply_step(site.gateway.remove_device("assistant"))
        case "rotate key":
            site.apply_step(site.gateway.enrol_device(replace(record, key=OTHER_KEY)))
        case "revoke grant":
            site.apply_step(site.gateway.enrol_device(replace(record, grants={})))
        case "quarantine appliance":
            site.apply_step(site.gateway.quarantine_device("lobby", site.now))
    site.run_for(5)
    assert_not_played(site)
    assert 0 < site.lobby.last_audio_time - action_time <= CUT_DEADLINE_S


def test_gateway_outage_stops_playback_and_is_reported():
    site = VirtualSite()
    site.start_speech(generate_tone(2))
    site.run_for(0.3)
    site.intercept = drop_all_packets
    outage_time = site.now
    site.run_for(4)
    assert site.lobby.last_audio_time - outage_time <= LEASE_DEADLINE_S
    assert site.lobby.reports[-1] == {"event": "gateway", "present": False}
