"""The appliance's playback and display state, behind a real gateway engine, in virtual time."""

import numpy as np
import pytest

from lipgate_edge.runtime.display_state import REQUESTED_STATE_DURATION_S
from lipgate_edge.runtime.vad import VoiceActivityDetector
from lipgate_link.phrases import Phrase
from lipgate_link.protocol.messages import PRIORITY_URGENT, MicrophoneChunk
from lipgate_link.protocol.reasons import ReasonCode
from tests.support.site import SAMPLE_RATE_HZ, STEP_S, VirtualSite, deliver_unchanged, generate_tone
from tests.support.speech import encode_pcm, load_speech

BLOCK_SAMPLES = round(STEP_S * SAMPLE_RATE_HZ)
ECHO_DELAY_BLOCKS = 10


@pytest.fixture
def site():
    return VirtualSite()


def get_display_state(site):
    player = site.lobby.player
    return site.lobby.state_machine.display.get_display_state(player.get_position(), player.clock())


def assert_display(site, **expected):
    display_state = get_display_state(site)
    assert {name: getattr(display_state, name) for name in expected} == expected


def get_speech_event_names(site):
    return [event["event"] for event in site.lobby.reports if event["event"] != "gateway"]


def drop_all_packets(site):
    site.intercept = lambda direction, device_name, packet: []


def disconnect_gateway(site):
    drop_all_packets(site)
    site.run_until(lambda: get_display_state(site).disconnected, "the disconnection badge", timeout=4)


def make_silence(duration_s):
    return np.zeros(duration_s * SAMPLE_RATE_HZ, np.float32)


def test_caption_and_expression_are_shown_during_playback_and_then_expire(site):
    assert_display(site, state="idle", disconnected=False)
    speech = site.start_speech(generate_tone(1), caption="三楼到了", expression="happy")
    assert_display(site, caption="")
    site.run_for(0.5)
    assert_display(site, state="speaking", expression="happy", caption="三楼到了")
    assert get_display_state(site).caption_elapsed_s == pytest.approx(0.42, abs=0.03)
    assert site.wait_for_outcome(speech) == ("played", "")
    assert_display(site, state="idle", caption="三楼到了")
    site.run_for(2)
    assert_display(site, state="idle", expression="neutral", caption="")
    assert get_speech_event_names(site) == ["started", "spoke"]


def test_lease_is_enforced_while_the_poll_loop_is_blocked(site):
    site.start_speech(generate_tone(10))
    site.run_for(1)
    site.lobby.state_machine.poll_events = list
    blocked_time = site.now
    drop_all_packets(site)
    site.run_for(3)
    assert 0.5 < site.lobby.last_audio_time - blocked_time <= 1


def test_extra_speaker_latency_delays_the_position_and_the_outcome(site):
    site.lobby.player.extra_latency_s = 0.5
    speech = site.start_speech(generate_tone(1))
    site.run_for(0.9)
    assert get_display_state(site).caption_elapsed_s == pytest.approx(0.32, abs=0.03)
    assert site.wait_for_outcome(speech) == ("played", "")
    assert site.now - site.lobby.last_audio_time >= 0.48


def test_unknown_expression_is_shown_as_neutral(site):
    site.start_speech(generate_tone(1), expression="smug")
    site.run_for(0.5)
    assert_display(site, state="speaking", expression="neutral")


def test_cut_removes_the_caption_immediately(site):
    speech = site.start_speech(generate_tone(5), caption="Go to the roof")
    site.run_for(0.5)
    site.apply_step(site.gateway.quarantine_device("assistant", site.now))
    site.run_for(0.04)
    assert_display(site, caption="")
    assert site.wait_for_outcome_code(speech) == ("cut", ReasonCode.QUARANTINED)


def test_open_stream_without_audio_is_shown_as_thinking(site):
    site.start_speech(b"", is_last=False)
    site.run_for(0.2)
    assert_display(site, state="idle")
    site.run_for(0.4)
    assert_display(site, state="thinking")


def test_requested_state_expires(site):
    site.assistant.endpoint.set_face_state("lobby", "listening", site.assistant.now, "concerned")
    site.run_for(0.1)
    assert_display(site, state="listening", expression="concerned")
    site.run_for(REQUESTED_STATE_DURATION_S, step=0.05)
    assert_display(site, state="idle", expression="neutral")


def test_senders_receive_interruption_expiry_and_cancellation_outcomes(site):
    alarm = site.add_device("alarm", "voice", grants={"lobby": "urgent"}, unwitnessed=True)
    site.run_for(0.1)
    normal_speech = site.start_speech(generate_tone(4))
    expiring_speech = site.start_speech(generate_tone(1), expiry=0.5)
    assert site.wait_for_outcome(expiring_speech) == ("refused", "expired in the queue")
    assert site.wait_for_outcome_code(expiring_speech) == ("refused", ReasonCode.QUEUE_EXPIRED)
    urgent_speech = site.start_speech(generate_tone(4), sender=alarm, priority="urgent")
    assert site.wait_for_outcome(normal_speech) == ("cut", "interrupted by urgent speech")
    alarm.endpoint.cancel_stream(urgent_speech.stream_id)
    assert site.wait_for_outcome_code(urgent_speech) == ("cut", ReasonCode.CANCELLED)
    assert site.lobby.audible_seconds < 1


def test_speech_longer_than_every_buffer_is_played_completely(site):
    assert site.wait_for_outcome(site.start_speech(generate_tone(70)), timeout=80) == ("played", "")
    assert site.lobby.audible_seconds == pytest.approx(70, abs=0.01)


def test_phrases_play_while_the_gateway_is_disconnected(site):
    disconnect_gateway(site)
    assert_display(site, state="away")
    phrase = Phrase("floor-3", SAMPLE_RATE_HZ, generate_tone(2), caption="Third floor")
    phrase_id = site.lobby.state_machine.play_phrase(phrase)
    site.run_for(1)
    assert_display(site, state="speaking", caption="Third floor", disconnected=True)
    site.run_for(1.2)
    assert site.lobby.audible_seconds == pytest.approx(2, abs=0.01)
    assert site.lobby.reports[-1] == {
        "event": "spoke",
        "source": "controller",
        "caption": "Third floor",
        "id": phrase_id,
        "phrase": "floor-3",
        "reason": "",
    }


def test_cancel_phrase_does_not_affect_remote_speech(site):
    state_machine = site.lobby.state_machine
    remote_speech = site.start_speech(generate_tone(1))
    site.run_for(0.2)
    phrase_ids = [
        state_machine.play_phrase(Phrase(name, SAMPLE_RATE_HZ, generate_tone(1))) for name in ("up", "down", "down")
    ]
    assert state_machine.cancel_phrase(phrase_ids[0]) == 1
    assert state_machine.cancel_phrase("down") == 2
    assert state_machine.cancel_phrase(0) == 0
    assert state_machine.cancel_phrase("up") == 0
    assert site.wait_for_outcome(remote_speech) == ("played", "")


def test_urgent_phrase_interrupts_remote_speech(site):
    remote_speech = site.start_speech(generate_tone(3))
    site.run_for(0.3)
    site.lobby.state_machine.play_phrase(Phrase("overload", SAMPLE_RATE_HZ, generate_tone(0.5), PRIORITY_URGENT))
    assert site.wait_for_outcome_code(remote_speech) == ("cut", ReasonCode.INTERRUPTED)


class SimulatedMicrophone:
    """Feeds the appliance a mix of the test's audio, noise, and the echo of its own speaker."""

    def __init__(self, site):
        self.displayed_states = []
        self._site = site
        self._detector = VoiceActivityDetector(SAMPLE_RATE_HZ)
        self._random = np.random.default_rng(0)
        site.assistant.endpoint.start_listening(site.assistant.now)
        self.feed_audio(make_silence(1))

    @property
    def delivered_chunks(self):
        return [event for event in self._site.assistant.events if isinstance(event, MicrophoneChunk)]

    def feed_audio(self, samples):
        appliance = self._site.lobby
        for block in samples[: len(samples) // BLOCK_SAMPLES * BLOCK_SAMPLES].reshape(-1, BLOCK_SAMPLES):
            self._site.run_for(STEP_S)
            has_echo = len(appliance.audio_blocks) >= ECHO_DELAY_BLOCKS
            echo = appliance.audio_blocks[-ECHO_DELAY_BLOCKS] if has_echo else 0
            mix = (block + echo + self._random.normal(0, 0.003, BLOCK_SAMPLES)).astype(np.float32)
            appliance.state_machine.process_microphone_audio(mix, self._detector, "assistant")
            state = get_display_state(self._site).state
            if self.displayed_states[-1:] != [state]:
                self.displayed_states.append(state)


def test_utterance_is_sent_to_the_voice_service(site):
    microphone = SimulatedMicrophone(site)
    utterance = load_speech("going-up")
    assert microphone.delivered_chunks == []
    microphone.feed_audio(np.concatenate([utterance, make_silence(7)]))
    assert sum(chunk.is_last for chunk in microphone.delivered_chunks) == 1
    delivered = np.frombuffer(b"".join(chunk.pcm for chunk in microphone.delivered_chunks), "<i2") / 32768
    assert np.sum(delivered**2) == pytest.approx(np.sum(utterance**2), rel=0.02)
    assert len(delivered) < len(utterance) + 1.1 * SAMPLE_RATE_HZ
    assert microphone.displayed_states == ["idle", "listening", "thinking", "idle"]


def test_echo_of_the_speaker_is_not_sent(site):
    microphone = SimulatedMicrophone(site)
    site.start_speech(encode_pcm(load_speech("going-up")))
    microphone.feed_audio(make_silence(4))
    assert get_speech_event_names(site) == ["started", "spoke"]
    assert microphone.delivered_chunks == []


def test_audio_captured_while_disconnected_is_never_sent(site):
    microphone = SimulatedMicrophone(site)
    disconnect_gateway(site)
    microphone.feed_audio(load_speech("going-up"))
    site.intercept = deliver_unchanged
    microphone.feed_audio(make_silence(4))
    assert_display(site, disconnected=False)
    assert microphone.delivered_chunks == []
