"""Audio and video input. WAV and raw PCM are read without PyAV; all other formats go through FFmpeg."""

from lipgate_models.media.audio import AudioReader, open_audio, read_audio
from lipgate_models.media.ffmpeg import import_av, video_frames
from lipgate_models.media.source import MediaError, MediaLocation, NoAudioTrackError, NoVideoTrackError

__all__ = [
    "AudioReader",
    "MediaError",
    "MediaLocation",
    "NoAudioTrackError",
    "NoVideoTrackError",
    "import_av",
    "open_audio",
    "read_audio",
    "video_frames",
]
