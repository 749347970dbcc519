"""Records lip-reading examples from a camera, with a prompt for each word."""

from collections.abc import Callable, Sequence
from time import monotonic

from lipgate_edge.devices import Camera
from lipgate_edge.perception.media_files import get_face_tracker
from lipgate_models.lipread import MouthClip, MouthFrame, WordSegmenter
from lipgate_models.lipread.enrolment import WordExample
from lipgate_models.lipread.segmentation import is_still

WORD_TIMEOUT_S = 30.0


def record_examples(
    camera: Camera, words: Sequence[str], examples_per_word: int, show_prompt: Callable[[str], object]
) -> list[WordExample]:
    """Prompt for each word in turn, `examples_per_word` times. Raises `TimeoutError` if a word is not detected."""
    examples = []
    for repetition in range(1, examples_per_word + 1):
        for word in words:
            show_prompt(f"Rest your lips, say “{word}”, and rest them again ({repetition} of {examples_per_word})")
            examples.append(WordExample.from_clip(word, _capture_word(camera)))
    return examples


def _capture_word(camera: Camera) -> MouthClip:
    segmenter = WordSegmenter()
    deadline = monotonic() + WORD_TIMEOUT_S
    is_face_detected = False
    while monotonic() < deadline:
        image = camera.capture()
        now = monotonic()
        if image is not None and (face := get_face_tracker().track(image)):
            is_face_detected = True
            clip = segmenter.push_frame(MouthFrame.from_face(now, face, image))
            if clip and not is_still(clip):
                return clip
    missing = "word between two rests" if is_face_detected else "face"
    raise TimeoutError(
        camera.problem or f"no {missing} was detected within {WORD_TIMEOUT_S:g} s; face the camera, in good light"
    )
