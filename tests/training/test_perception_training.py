"""Short training runs of the lip readers and the emotion recogniser, on synthetic corpora."""

import numpy as np
import torch

from lipgate.cli import main
from lipgate_models.emotion import EMOTIONS, EmotionRecogniser, EmotionRecording, VoiceFrames
from lipgate_models.emotion.geometry import MESH_INDICES, normalise_shapes
from lipgate_models.lipread import ENGINES, LipReader
from lipgate_models.lipread.encoders import VISUAL_FILENAMES, SequenceEncoder
from lipgate_models.lipread.mouth_crops import standardise_images
from lipgate_models.lipread.training.corpus import GridSentence
from lipgate_models.lipread.training.network import EncoderNetwork, count_multiplications
from lipgate_models.lipread.training.train import MAX_COST_FRACTION
from lipgate_models.lipread.vocabulary import DIGITS, GRID_GRAMMAR
from tests.support.face_videos import write_face_video
from tests.support.speech import encode_wav, load_speech


def run_training(model_name, data_directory, *options):
    """Train for two steps, and return the output directory."""
    output_directory = data_directory / "output"
    arguments = ["train", model_name, "--data", data_directory, "-o", output_directory, "--steps", 2, *options]
    assert main(list(map(str, arguments))) == 0
    return output_directory


def write_grid_corpus(data_directory, work_directory):
    """Write 75 sentences that share one video, and return its mouth clip."""
    video_path = write_face_video(data_directory / "grid/s1/0.mp4", "--aoeaoe-aoe--", audio=load_speech()[:28000])
    clip = GridSentence(video_path, data_directory / "0.npz", [], "").clip
    text_rows = ["clip\ttext"]
    word_rows = ["clip\tstart\tend\tword"]
    for index in range(1, 76):
        words = [slot[index % len(slot)] for slot in GRID_GRAMMAR]
        text_rows.append(f"s1/{index}\t{' '.join(words)}")
        for position, word in enumerate(words):
            word_rows.append(f"s1/{index}\t{0.2 * position + 0.3}\t{0.2 * position + 0.5}\t{word}")
        video_path.with_stem(str(index)).symlink_to(video_path)
        GridSentence(video_path, work_directory / f"mouths/s1/{index}.npz", [], "").cache_clip(clip)
    (data_directory / "grid/text.tsv").write_text("\n".join(text_rows))
    (data_directory / "grid/words.tsv").write_text("\n".join(word_rows))
    (data_directory / "noise/hum").mkdir(parents=True)
    (data_directory / "noise/hum/1.opus").write_bytes(encode_wav(0.1 * np.sin(np.arange(16000) / 9)))
    return clip


def test_lip_readers_are_trained_and_int8_export_matches_torch(tmp_path):
    work_directory = tmp_path / "work"
    clip = write_grid_corpus(tmp_path, work_directory)

    output_directory = run_training("lipread", tmp_path, "--work", work_directory)

    dense_network = EncoderNetwork(is_visual=True).load_checkpoint(work_directory / "dense.npz")
    network = EncoderNetwork(is_visual=True).load_checkpoint(work_directory / "pruned.npz").eval()
    assert count_multiplications(network) <= MAX_COST_FRACTION * count_multiplications(dense_network)
    images = standardise_images(clip.images)
    expected = network(network.front_end(torch.tensor(images))[None])[0].detach().numpy()
    actual = SequenceEncoder(VISUAL_FILENAMES, output_directory).encode_frames(images).logits
    assert np.abs(actual - expected).max() < 0.1 * np.abs(expected).max()
    for engine in ENGINES:
        assert LipReader("digits", engine, output_directory).read_clip(clip, load_speech()).text in DIGITS


def test_emotion_recogniser_is_trained(tmp_path):
    speech = load_speech("going-up")
    for actor in range(3):
        actor_directory = tmp_path / f"crema-d/{actor}"
        actor_directory.mkdir(parents=True)
        for index, code in enumerate(["NEU", "HAP", "SAD", "ANG", "FEA", "DIS"]):
            (actor_directory / f"{actor}_A_{code}_XX.wav").write_bytes(encode_wav(speech, 12000 + 2000 * index))
    for corpus_name in ("librispeech", "speechocean"):
        (tmp_path / corpus_name).symlink_to(tmp_path / "crema-d")
    rng = np.random.default_rng(0)
    points = rng.normal(0, 100, (len(MESH_INDICES), 2)) + rng.normal(0, 3, (280, len(MESH_INDICES), 2))
    (tmp_path / "ferplus").mkdir()
    np.savez(
        tmp_path / "ferplus/geometry.npz",
        points=points,
        mesh_index=MESH_INDICES,
        votes=np.tile(np.eye(7), (40, 1)),
        classes=["neutral", "happiness", "surprise", "sadness", "anger", "disgust", "fear"],
        is_test=np.arange(280) < 7,
    )

    output_directory = run_training("emotion", tmp_path)

    recording = EmotionRecording(VoiceFrames.from_audio(load_speech()), face_shapes=list(normalise_shapes(points[:3])))
    assert recording.predict_emotion(EmotionRecogniser(output_directory)).scores.keys() == set(EMOTIONS)
