"""Video input: timestamps, rotation and missing tracks."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from lipgate_models.media import MediaError, NoAudioTrackError, NoVideoTrackError, read_audio, video_frames
from tests.support.encoding import encode_speech
from tests.support.speech import encode_wav, load_speech

SAMPLE_RATE = 16000
SPEECH = load_speech("going-up", SAMPLE_RATE)


def write_video(path, first_pts=0, with_audio=True, configure_stream=None):
    """Write five 32x16 frames at 10 fps, each white in its top left corner."""
    image = np.zeros((16, 32, 3), np.uint8)
    image[:8, :8] = 255
    with av.open(str(path), "w") as container:
        video_stream = container.add_stream("mpeg4", 10, width=32, height=16)
        if configure_stream:
            configure_stream(video_stream)
        if with_audio:
            audio_stream = container.add_stream("pcm_s16le", SAMPLE_RATE, layout="mono")
            audio_frame = av.AudioFrame.from_ndarray(SPEECH[None], "fltp", "mono")
            audio_frame.sample_rate = SAMPLE_RATE
            audio_frame.pts = 0
            container.mux(audio_stream.encode(audio_frame))
        for index in range(5):
            video_frame = av.VideoFrame.from_ndarray(image, "rgb24")
            video_frame.pts = first_pts + index
            container.mux(video_stream.encode(video_frame))
        container.mux(video_stream.encode(None))
    return path


def test_frame_times_are_relative_to_the_start_of_the_audio(tmp_path):
    path = write_video(tmp_path / "late.mkv", first_pts=3)
    assert [time_s for time_s, _ in video_frames(path)] == pytest.approx([0.3, 0.4, 0.5, 0.6, 0.7])
    samples, _ = read_audio(path)
    assert np.corrcoef(samples, SPEECH)[0, 1] > 0.999


def test_rotation_metadata_is_applied(tmp_path):
    path = write_video(tmp_path / "phone.mp4", with_audio=False)
    data = bytearray(path.read_bytes())
    matrix_offset = data.index(b"tkhd") + 44
    struct.pack_into(">5i", data, matrix_offset, 0, 1 << 16, 0, -1 << 16, 0)  # 90 degrees clockwise
    path.write_bytes(data)
    _, image = next(video_frames(path))
    assert image.shape == (32, 16, 3)
    assert image[2, -2].min() > 200


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied_to_every_frame(tmp_path, degrees, is_mirrored):
    _, stored_image = next(video_frames(write_video(tmp_path / "stored.mp4", with_audio=False)))
    expected_image = np.rot90(stored_image, degrees // 90)[:, :: -1 if is_mirrored else 1]
    path = write_video(
        tmp_path / "phone.mp4",
        with_audio=False,
        configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    assert [np.array_equal(image, expected_image) for _, image in video_frames(path)] == [True] * 5


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(
    ("pixel_aspect_ratio", "degrees", "expected_shape"),
    [(Fraction(2), 0, (16, 64, 3)), (Fraction(1, 2), 0, (32, 32, 3)), (Fraction(2), 90, (64, 16, 3))],
)
def test_pixels_are_made_square_before_rotation(tmp_path, suffix, pixel_aspect_ratio, degrees, expected_shape):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = pixel_aspect_ratio
        stream.set_display_rotation(degrees)

    _, image = next(video_frames(write_video(tmp_path / f"wide{suffix}", 0, False, configure_stream)))
    assert image.shape == expected_shape


def test_cover_art_is_not_a_video_track():
    cover_file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(cover_file, "PNG")
    apic_body = b"\0image/png\0\3\0" + cover_file.getvalue()
    apic_frame = b"APIC" + struct.pack(">IH", len(apic_body), 0) + apic_body
    id3_tag = b"ID3\3\0\0\0\0" + bytes(divmod(len(apic_frame), 128)) + apic_frame
    data = id3_tag + encode_speech("mp3", "going-up")
    assert av.open(io.BytesIO(data)).streams.video
    with pytest.raises(NoVideoTrackError):
        next(video_frames(io.BytesIO(data)))


@pytest.mark.parametrize(("data", "expected_cause"), [(b"", "is empty$"), (b"words " * 99, "in a known format$")])
def test_video_error_does_not_suggest_raw_pcm(data, expected_cause):
    with pytest.raises(MediaError, match=expected_cause):
        next(video_frames(io.BytesIO(data)))


def test_missing_track_raises_a_specific_error(tmp_path):
    with pytest.raises(NoAudioTrackError, match="has no audio track"):
        read_audio(write_video(tmp_path / "silent.mp4", with_audio=False))
    with pytest.raises(NoVideoTrackError, match="has no video track"):
        next(video_frames(io.BytesIO(encode_wav(SPEECH))))
