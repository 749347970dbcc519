"""Speech through the gateway: pacing, limits, packet loss, queues, groups and microphone audio."""

import pytest

from lipgate_gateway.comdet import PresenceChanged
from lipgate_gateway.core import audio_gate, sessions
from lipgate_gateway.core.events import HealthReceived, MessageDropped, NoticeReceived, StreamEnded
from lipgate_link.endpoints.utterance_assembler import UtteranceAssembler
from lipgate_link.protocol.clock import to_tick
from lipgate_link.protocol.header import PacketKind
from lipgate_link.protocol.messages import BYTES_PER_SAMPLE, AudioChunk, LeaseRenewal, StreamStart
from lipgate_link.protocol.reasons import ReasonCode
from tests.support.site import SAMPLE_RATE_HZ, VirtualSite, generate_tone, get_packet_kind

PLAYED = ("played", "")
LATENCY_DEADLINE_S = 0.2
UNPACED_STREAM_ID = 99
UNPACED_CHUNK_BYTES = 4000


@pytest.fixture
def site():
    return VirtualSite()


def add_voice(site, name="announcer", **grants):
    sender = site.add_device(name, "voice", grants=grants or {"*": "urgent"}, unwitnessed=True)
    site.run_for(0.1)
    return sender


def play_tone(site, duration, **options):
    """Return the result and the reason text."""
    return site.wait_for_outcome(site.start_speech(generate_tone(duration), **options))


def wait_for_stream_end(site, timeout=30):
    return site.run_until(lambda: site.get_events(StreamEnded), "a stream to end", timeout)[0]


def send_without_pacing(site, pcm, byte_offsets=None):
    """Send all chunks at once, ignoring the send window, and return the gateway's `StreamEnded` event."""
    channel = site.assistant.endpoint.channel
    echo = channel.get_echo(site.assistant.now)
    channel.send_message(StreamStart(UNPACED_STREAM_ID, echo, "lobby", SAMPLE_RATE_HZ))
    for offset in byte_offsets or range(0, len(pcm), UNPACED_CHUNK_BYTES):
        chunk_pcm = pcm[offset : offset + UNPACED_CHUNK_BYTES]
        channel.send_message(AudioChunk(UNPACED_STREAM_ID, echo, offset // BYTES_PER_SAMPLE, chunk_pcm))
    channel.send_message(LeaseRenewal(UNPACED_STREAM_ID, echo, len(pcm) // BYTES_PER_SAMPLE, is_last=True))
    return wait_for_stream_end(site, timeout=100)


def test_playback_starts_within_200_ms(site):
    start_time = site.now
    site.start_speech(generate_tone(1))
    site.run_until(lambda: site.lobby.last_audio_time, "the first audio")
    assert site.lobby.last_audio_time - start_time <= LATENCY_DEADLINE_S


def test_long_recording_is_paced_not_truncated(site):
    speech = site.start_speech(generate_tone(65))
    site.run_for(10)
    assert site.assistant.endpoint.get_backlog_seconds(speech.stream_id) == pytest.approx(53, abs=0.6)
    assert site.wait_for_outcome(speech, timeout=100) == PLAYED
    assert site.lobby.audible_seconds == pytest.approx(65, rel=0.002)


def test_gateway_paces_sender_that_ignores_send_window(site):
    assert send_without_pacing(site, generate_tone(65)).result == "played"
    assert site.lobby.audible_seconds == pytest.approx(65, rel=0.002)


def test_gateway_buffer_is_bounded_per_key(site, monkeypatch):
    monkeypatch.setattr(audio_gate, "MAX_BUFFERED_BYTES", 1 << 20)
    event = send_without_pacing(site, generate_tone(40))
    assert event.reason_code == ReasonCode.BUFFER_OVERFLOW
    assert "1 MB" in event.reason


def test_overlapping_chunks_cut_the_stream(site):
    assert send_without_pacing(site, generate_tone(1), byte_offsets=[0, 0]).reason_code == ReasonCode.OVERLAPPING_CHUNKS


def test_open_streams_are_bounded_per_key(site, monkeypatch):
    monkeypatch.setattr(audio_gate, "MAX_STREAMS_PER_KEY", 2)
    *_, third_speech = [site.start_speech(generate_tone(1)) for _ in range(3)]
    assert site.wait_for_outcome_code(third_speech) == ("refused", ReasonCode.TOO_MANY_STREAMS)


def test_small_odd_sized_writes_are_coalesced_without_loss(site):
    write_size = 7
    speech = site.start_speech(b"", is_last=False)
    pcm = generate_tone(0.3)
    for offset in range(0, len(pcm), write_size):
        end = offset + write_size
        site.assistant.endpoint.write_audio(
            speech.stream_id, pcm[offset:end], site.assistant.now, is_last=end >= len(pcm)
        )
    assert site.wait_for_outcome(speech) == PLAYED
    assert 0.12 < site.lobby.played_audio[100:4700].min() < site.lobby.played_audio.max() < 0.37  # the tone's range
    assert len(site.get_recorded_packets("up", kind=PacketKind.AUDIO)) <= 31  # one for each 10 ms, and the remainder


@pytest.mark.parametrize("lossy_direction", ["up", "down"])
def test_burst_loss_is_reported_and_does_not_stall_the_stream(site, lossy_direction):
    burst_end = site.now + 0.1

    def drop_first_burst(direction, _device_name, packet):
        is_lost = direction == lossy_direction and get_packet_kind(packet) == PacketKind.AUDIO and site.now < burst_end
        return [] if is_lost else [(0, packet)]

    site.intercept = drop_first_burst
    speech = site.start_speech(generate_tone(8))
    assert site.wait_for_outcome_code(speech, timeout=12) == ("played", ReasonCode.AUDIO_LOST)
    _, reason = site.wait_for_outcome(speech)
    lost_percent, _, description = reason.partition("% ")
    assert 20 <= float(lost_percent) < 30
    assert description == "of the audio was lost on the way"


@pytest.mark.parametrize("lossy_direction", ["up", "down"])
def test_lost_outcome_is_retransmitted(site, lossy_direction):
    dropped_packets = []

    def drop_first_outcome(direction, _device_name, packet):
        if direction == lossy_direction and get_packet_kind(packet) == PacketKind.OUTCOME and not dropped_packets:
            dropped_packets.append(packet)
            return []
        return [(0, packet)]

    site.intercept = drop_first_outcome
    assert play_tone(site, 0.2) == PLAYED
    assert dropped_packets


def test_reordered_chunks_are_all_played(site):
    def add_jitter(_direction, _device_name, packet):
        jitter = site.random.uniform(0, 0.04)
        return [(0 if get_packet_kind(packet) == PacketKind.START else jitter, packet)]

    site.intercept = add_jitter
    assert play_tone(site, 5) == PLAYED


def test_queued_speech_expires(site):
    playing = site.start_speech(generate_tone(6))
    default_expiry = site.start_speech(generate_tone(1))
    long_expiry = site.start_speech(generate_tone(1), expiry=10)
    assert site.wait_for_outcome_code(default_expiry) == ("refused", ReasonCode.QUEUE_EXPIRED)
    assert site.wait_for_outcome(playing) == PLAYED
    assert site.wait_for_outcome(long_expiry) == PLAYED


def test_urgent_speech_interrupts(site):
    announcer = add_voice(site)
    normal_speech = site.start_speech(generate_tone(5))
    site.run_for(1)
    assert play_tone(site, 1, sender=announcer, priority="urgent") == PLAYED
    assert site.wait_for_outcome_code(normal_speech) == ("cut", ReasonCode.INTERRUPTED)


def test_cancellation_affects_only_the_senders_own_stream(site):
    announcer = add_voice(site)
    speech = site.start_speech(generate_tone(5))
    site.run_for(0.5)
    announcer.endpoint.cancel_stream(site.start_speech(generate_tone(1), sender=announcer).stream_id)
    site.run_for(0.5)
    assert site.lobby.last_audio_time > site.now
    site.assistant.endpoint.cancel_stream(speech.stream_id)
    cancel_time = site.now
    assert site.wait_for_outcome_code(speech) == ("cut", ReasonCode.CANCELLED)
    site.run_for(1)
    assert site.lobby.last_audio_time - cancel_time <= LATENCY_DEADLINE_S


def test_sender_timeout_ends_its_stream(site):
    site.start_speech(generate_tone(0.5), is_last=False)
    site.run_for(0.2)
    site.power_off(site.assistant)
    assert wait_for_stream_end(site, timeout=4).reason_code == ReasonCode.CONNECTION_LOST


def test_group_speech_plays_on_each_member_and_names_failed_members(site):
    lift = site.add_device("lift", "appliance", groups=("lifts",))
    announcer = add_voice(site, lifts="normal")
    assert play_tone(site, 3, target="lifts", sender=announcer) == PLAYED
    assert lift.audible_seconds == site.lobby.audible_seconds == pytest.approx(3, rel=0.002)
    site.power_off(lift)
    site.run_for(3.1)
    assert play_tone(site, 1, target="lifts", sender=announcer) == ("cut", "lift: lift is offline")
    assert play_tone(site, 1, target="lift", sender=announcer) == ("refused", "lift is offline")
    assert play_tone(site, 1, target="lofts", sender=announcer) == ("refused", "no appliance or group is named lofts")
    presence = site.get_events(PresenceChanged)[-1]
    assert (presence.node, presence.online) == ("lift", False)


def test_busy_member_does_not_stall_its_group(site):
    lift = site.add_device("lift", "appliance", groups=("lifts",))
    announcer = add_voice(site)
    site.start_speech(generate_tone(4))
    site.run_for(0.2)
    assert play_tone(site, 6, target="lifts", sender=announcer) == PLAYED
    (audible_indices,) = lift.played_audio.nonzero()
    assert audible_indices[-1] - audible_indices[0] + 1 == len(audible_indices)


def test_gateway_announcement_is_paced_and_cut_with_its_source(site):
    site.apply_step(site.gateway.play_announcement("lifts", generate_tone(3), SAMPLE_RATE_HZ, site.now, caption="Leak"))
    wait_for_stream_end(site)
    assert site.get_events(StreamEnded) == [StreamEnded("gateway", "lobby", "played", "", "normal", "Leak", 3)]
    site.apply_step(
        site.gateway.play_announcement("lobby", generate_tone(9), SAMPLE_RATE_HZ, site.now, source="assistant")
    )
    site.run_for(1)
    site.apply_step(site.gateway.quarantine_device("assistant", site.now))
    site.run_for(2)
    assert site.lobby.audible_seconds == pytest.approx(4, abs=0.2)


def test_sessions_per_voice_key_are_bounded(site, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_VOICE_SESSIONS", 2)
    second_sender = site.boot_device(site.get_bundle("assistant"))
    third_sender = site.boot_device(site.get_bundle("assistant"))
    site.run_for(0.1)
    speeches = [site.start_speech(generate_tone(0.3), sender=sender) for sender in (site.assistant, second_sender)]
    assert [site.wait_for_outcome(speech) for speech in speeches] == [PLAYED, PLAYED]
    assert not third_sender.is_joined
    second_sender.endpoint.channel.close_session()
    site.run_for(0.02)
    site.power_off(second_sender)
    site.run_until(lambda: third_sender.is_joined, "the third session to join", timeout=1.5)


def test_microphone_audio_reaches_only_the_addressed_listening_and_granted_voice(site):
    unaddressed = add_voice(site)
    ungranted = add_voice(site, "ungranted", washer="normal")
    not_listening = site.boot_device(site.get_bundle("assistant"))
    for sender in site.assistant, unaddressed, ungranted:
        sender.endpoint.start_listening(sender.now)
    site.run_for(0.1)
    pcm = generate_tone(0.5)
    for voice_name in "assistant", "ungranted":
        site.lobby.endpoint.send_microphone_audio(voice_name, pcm, SAMPLE_RATE_HZ, site.lobby.now, is_last=False)
        site.lobby.endpoint.send_microphone_audio(voice_name, b"", SAMPLE_RATE_HZ, site.lobby.now, is_last=True)
    site.run_for(0.1)
    assembler = UtteranceAssembler()
    (utterance,) = [utterance for chunk in site.assistant.events for utterance in assembler.add_chunk(chunk, 0)]
    assert (utterance.appliance, utterance.rate, utterance.pcm) == ("lobby", SAMPLE_RATE_HZ, pcm)
    assert unaddressed.events == ungranted.events == not_listening.events == []


def test_health_notices_and_face_states_are_delivered(site):
    site.lobby.endpoint.send_health({"speaker": "x" * 500, "frames": 3, "gateway": True})
    site.lobby.endpoint.send_notice("spoke", {"phrase": "floor-3"})
    site.assistant.endpoint.set_face_state("lobby", "thinking", site.assistant.now)
    site.run_for(0.1)
    truncated_health = {"speaker": "x" * 200, "frames": 3, "gateway": True}
    assert site.get_events(HealthReceived) == [HealthReceived("lobby", truncated_health)]
    assert site.get_events(NoticeReceived) == [NoticeReceived("lobby", "spoke", {"phrase": "floor-3"})]
    assert site.lobby.state_machine.display.get_display_state(None, site.lobby.now).state == "thinking"


def test_compromised_appliance_cannot_start_a_stream(site):
    washer = site.add_device("washer", "appliance")
    site.run_for(0.1)
    washer.endpoint._channel.send_message(StreamStart(0, to_tick(site.now), "lobby", SAMPLE_RATE_HZ))
    site.run_for(0.1)
    (dropped,) = site.get_events(MessageDropped)
    assert dropped.node == "washer"
    assert "start message" in dropped.reason
