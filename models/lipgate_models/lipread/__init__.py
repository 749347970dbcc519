"""Lip reading of known words: `LipReader().read_clip(extract_mouth_clip(video_frames(path), FaceTracker()))`."""

from lipgate_models.lipread.mouth_crops import MouthClip, MouthFrame, extract_mouth_clip
from lipgate_models.lipread.reader import ENGINES, LipReader, LipReading
from lipgate_models.lipread.segmentation import WordSegmenter

__all__ = ["ENGINES", "LipReader", "LipReading", "MouthClip", "MouthFrame", "WordSegmenter", "extract_mouth_clip"]
