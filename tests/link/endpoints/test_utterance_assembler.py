from lipgate_link.endpoints.utterance_assembler import UtteranceAssembler
from lipgate_link.protocol.messages import MicrophoneChunk


def test_lost_chunks_become_silence_and_utterance_times_out():
    assembler = UtteranceAssembler()
    chunk = MicrophoneChunk(0, 0, "lobby", 16000, sample_offset=2, pcm=b"\1\1", is_last=False)
    assert assembler.add_chunk(chunk, now=0) == []
    assert assembler.poll(now=1) == []
    (utterance,) = assembler.poll(now=3)
    assert utterance.samples.tolist() == [0, 0, 257]
