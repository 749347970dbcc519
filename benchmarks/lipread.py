"""Lip reading on held-out GRID clips: accuracy, enrolment, audio-visual fusion in noise, and live word detection."""

import argparse
import json
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from lipgate_edge.perception.state import MIN_WORD_CONFIDENCE
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipread import ENGINES, LipReader, MouthClip, MouthFrame, WordSegmenter
from lipgate_models.lipread.encoders import WEIGHTS_DIRECTORY, decode_logits
from lipgate_models.lipread.enrolment import WordExample
from lipgate_models.lipread.mouth_crops import FPS, interpolate_frames, standardise_images
from lipgate_models.lipread.training import corpus
from lipgate_models.lipread.training.corpus import GridSentence, TimedText
from lipgate_models.lipread.vocabulary import GRID_GRAMMAR

COMMAND_SLOT = 0
LETTER_SLOT = 3
DIGIT_SLOT = 4
CLIP_DURATION_S = 3
WORD_MARGIN_S = 0.04
MIN_REST_FRAMES = 6
DEFAULT_PHONE_COUNT = 3
PHONE_COUNTS = {
    **dict.fromkeys(["lay", "at", "by", "in", "two", "eight", "now"], 2),
    **dict.fromkeys(["place", "green", "zero", "six", "again", "please"], 4),
    "seven": 5,
}


def add_word_timings(sentences: list[GridSentence], data_directory: Path) -> None:
    """Derive word timings from phone timings, which are all that the corpus has for the other speakers."""
    phone_timings = corpus.load_timings(data_directory / "grid/phones.tsv")
    for sentence in sentences:
        phones = [
            phone for phone in phone_timings[f"{sentence.split}/{sentence.video_path.stem}"] if phone.text != "SIL"
        ]
        if not phones:
            sentence.words = []
            continue
        words = sentence.text.split()
        phone_counts = [PHONE_COUNTS.get(word, DEFAULT_PHONE_COUNT) for word in words]
        phone_counts[LETTER_SLOT] += len(phones) - sum(phone_counts)
        sentence.words = [
            TimedText(phones[start].start, phones[end - 1].end, word)
            for (start, end), word in zip(pairwise(np.cumsum([0, *phone_counts])), words, strict=True)
        ]


def extract_word(sentence: GridSentence, slot: int, margin_s: float = 0.0) -> MouthClip:
    word = sentence.words[slot]
    return sentence.clip.slice_time(word.start - margin_s, word.end + margin_s)


def make_isolated_word(sentence: GridSentence, slot: int) -> MouthClip:
    """GRID has no isolated words, so splice one between copies of the rest that follows its sentence."""
    rest = sentence.clip.slice_time(2.76, CLIP_DURATION_S).images
    return MouthClip(np.concatenate([rest, extract_word(sentence, slot, WORD_MARGIN_S).images, rest[::-1]]))


def compute_percentage(outcomes: list) -> float:
    return round(100 * float(np.mean(outcomes)), 1)


def find_word_errors(actual_text: str, expected_text: str) -> list[bool]:
    expected_words = expected_text.split()
    actual_words = actual_text.split() or [""] * len(expected_words)
    return [actual != expected for actual, expected in zip(actual_words, expected_words, strict=True)]


def measure_accuracy(sentences: list[GridSentence], engine: str, weights_directory: Path) -> dict:
    digit_reader = LipReader("digits", engine, weights_directory)
    sentence_reader = LipReader("grid", engine, weights_directory)
    digit_cases = [(sentence, sentence.words[DIGIT_SLOT].text) for sentence in sentences if sentence.words]

    def measure_digits(margin_s: float) -> float:
        return compute_percentage(
            [
                digit_reader.read_clip(extract_word(sentence, DIGIT_SLOT, margin_s)).text == digit
                for sentence, digit in digit_cases
            ]
        )

    results = {"digits_loosely_cut": measure_digits(0.12)}  # also loads the clips, before the timed run
    start_time = time.process_time()
    results["digits"] = measure_digits(0.0)
    results["ms_per_word"] = round(1000 * (time.process_time() - start_time) / len(digit_cases), 2)
    readings = [
        (digit_reader.read_clip(make_isolated_word(sentence, DIGIT_SLOT)), digit) for sentence, digit in digit_cases
    ]
    results["digits_between_rests"] = compute_percentage([reading.text == digit for reading, digit in readings])
    results["confident_errors"] = compute_percentage(
        [reading.text != digit and reading.confidence >= MIN_WORD_CONFIDENCE for reading, digit in readings]
    )
    results["word_error"] = compute_percentage(
        [find_word_errors(sentence_reader.read_clip(sentence.clip).text, sentence.text) for sentence in sentences]
    )
    return results


def split_for_enrolment(
    sentences: list[GridSentence], rng: np.random.Generator, examples_per_word: int = 5
) -> tuple[list[GridSentence], list[GridSentence]]:
    """Return random enrolment sentences for each command word, and the remaining sentences."""
    enrolled = []
    remaining = []
    counts = Counter()
    for index in rng.permutation(len(sentences)):
        word = sentences[index].words[COMMAND_SLOT].text
        counts[word] += 1
        subset = enrolled if counts[word] <= examples_per_word else remaining
        subset.append(sentences[index])
    return enrolled, remaining


def measure_enrolment(sentences: list[GridSentence], engine: str, weights_directory: Path, draw_count: int) -> float:
    def extract_command(sentence: GridSentence) -> tuple[str, MouthClip]:
        return sentence.words[COMMAND_SLOT].text, extract_word(sentence, COMMAND_SLOT, WORD_MARGIN_S)

    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(draw_count):
        enrolled, remaining = split_for_enrolment(sentences, rng)
        examples = [WordExample.from_clip(word, clip) for word, clip in map(extract_command, enrolled)]
        reader = LipReader(examples, engine, weights_directory)
        outcomes += [reader.read_clip(clip).text == word for word, clip in map(extract_command, remaining)]
    return compute_percentage(outcomes)


def measure_fusion(sentences: list[GridSentence], noises: list[np.ndarray], weights_directory: Path) -> dict:
    """Return the digit error rate at each SNR, over recorded noise, white noise and the babble of six sentences."""
    reader = LipReader("digits", weights_directory=weights_directory)
    rng = np.random.default_rng(0)
    results = {}
    for condition, snr_db in (("quiet", None), ("10 dB", 10), ("0 dB", 0), ("-10 dB", -10)):
        audio_errors = []
        fused_errors = []
        for sentence in sentences:
            audio = sentence.audio
            clip = extract_word(sentence, DIGIT_SLOT)
            digit = sentence.words[DIGIT_SLOT].text
            speech = audio[round(sentence.words[0].start * SAMPLE_RATE) : round(sentence.words[-1].end * SAMPLE_RATE)]
            talkers = [np.roll(other.audio, rng.integers(len(audio))) for other in rng.choice(sentences, 6)]
            babble = np.sum([np.resize(talker, len(audio)) for talker in talkers], 0)
            recorded_noise = np.resize(noises[rng.integers(len(noises))], len(audio))
            mixtures = [audio]
            if snr_db is not None:
                mixtures = [
                    (audio + speech.std() / (noise.std() + 1e-9) / 10 ** (snr_db / 20) * noise).astype(np.float32)
                    for noise in (recorded_noise, rng.normal(size=len(audio)), babble)
                ]
            fused_errors += [reader.read_clip(clip, mixture).text != digit for mixture in mixtures]
            audio_errors += [reader.read_audio_only(clip, mixture).text != digit for mixture in mixtures]
        results[condition] = {"audio": compute_percentage(audio_errors), "fused": compute_percentage(fused_errors)}
    return results


def segment_clip(clip: MouthClip, frame_indices: np.ndarray | None = None) -> list[MouthClip]:
    """Stream the clip, or its fractional `frame_indices`, with its first and last frames held for a second each."""
    if frame_indices is None:
        frame_indices = np.arange(len(clip), dtype=float)
    images = interpolate_frames(clip.images, np.pad(frame_indices, FPS, mode="edge"))
    segmenter = WordSegmenter()
    segments = (segmenter.push_frame(MouthFrame(index / FPS, image)) for index, image in enumerate(images))
    return [segment for segment in segments if segment]


def make_negative_cases(sentences: list[GridSentence], slot: int) -> dict[str, list[list[MouthClip]]]:
    """Return the segments of rest, of simulated chewing, and of the words outside `slot`.

    Chewing oscillates at 1.5 Hz through the start of a sentence, for 2 or 6 seconds.
    """
    rest_clips = [sentence.clip.slice_time(sentence.words[-1].end + 0.2, CLIP_DURATION_S) for sentence in sentences]
    onsets = [
        sentence.clip.slice_time(sentence.words[0].start - 0.12, sentence.words[0].start + 0.2)
        for sentence in sentences
    ]
    oscillations = [0.5 - 0.5 * np.cos(np.arange(duration_s * FPS) * 3 * np.pi / FPS) for duration_s in (2, 6)]
    return {
        "still": [segment_clip(rest) for rest in rest_clips if len(rest) >= MIN_REST_FRAMES],
        "chewing": [
            segment_clip(onset, oscillations[index % 2] * (len(onset) - 1)) for index, onset in enumerate(onsets)
        ],
        "other_words": [
            segment_clip(make_isolated_word(sentence, other_slot))
            for other_slot in range(len(GRID_GRAMMAR))
            if other_slot != slot
            for sentence in sentences
        ],
    }


def run_live_trials(reader: LipReader, sentences: list[GridSentence], slot: int) -> dict[str, list[bool]]:
    def read_accepted_words(segments: list[MouthClip]) -> list[str]:
        return [
            reading.text for reading in map(reader.read_clip, segments) if reading.confidence >= MIN_WORD_CONFIDENCE
        ]

    trials = [
        (read_accepted_words(segment_clip(make_isolated_word(sentence, slot))), sentence.words[slot].text)
        for sentence in sentences
    ]
    outcomes = {
        "detected": [accepted == [expected] for accepted, expected in trials],
        "wrong": [bool(set(accepted) - {expected}) for accepted, expected in trials],
    }
    for name, cases in make_negative_cases(sentences, slot).items():
        outcomes[name] = [bool(read_accepted_words(segments)) for segments in cases]
    return outcomes


def measure_live_enrolment(
    sentences: list[GridSentence], weights_directory: Path, draw_count: int, examples_per_word: int
) -> dict[str, float]:
    rng = np.random.default_rng(0)
    draw_results = []
    for _ in range(draw_count):
        enrolled, remaining = split_for_enrolment(sentences, rng, examples_per_word)
        examples = [
            WordExample.from_clip(sentence.words[COMMAND_SLOT].text, segment)
            for sentence in enrolled
            for segment in segment_clip(make_isolated_word(sentence, COMMAND_SLOT))[:1]
        ]
        draw_results.append(
            run_live_trials(LipReader(examples, weights_directory=weights_directory), remaining, COMMAND_SLOT)
        )
    return {
        name: compute_percentage([outcome for draw in draw_results for outcome in draw[name]])
        for name in draw_results[0]
    }


def measure_pruning(splits: dict[str, list[GridSentence]], work_directory: Path, step_count: int) -> list[dict]:
    """Prune the dense checkpoint of `lipgate train lipread --data` to several sizes, and fine-tune each equally."""
    import torch

    from lipgate_models.lipread.training import train
    from lipgate_models.lipread.training.batches import VideoSampler
    from lipgate_models.lipread.training.network import EncoderNetwork, count_multiplications

    @torch.no_grad()
    def transcribe_clip(network: EncoderNetwork, clip: MouthClip) -> str:
        logits = network(network.front_end(torch.tensor(standardise_images(clip.images)))[None])[0].numpy()
        word_scores = decode_logits(logits, GRID_GRAMMAR).word_scores
        return " ".join(slot[scores.argmax()] for slot, scores in zip(GRID_GRAMMAR, word_scores, strict=True))

    dense_network = EncoderNetwork(is_visual=True).load_checkpoint(work_directory / "dense.npz")
    rows = []
    for cost_fraction in (1.0, 0.55, 0.37, train.MAX_COST_FRACTION):
        threshold = train.find_pruning_threshold(dense_network, cost_fraction)
        network = train.make_pruned_copy(dense_network, threshold)
        train.train_encoder(network, VideoSampler(splits["training"], seed=1), step_count, peak_rate=2e-3)
        errors = [
            find_word_errors(transcribe_clip(network, sentence.clip), sentence.text) for sentence in splits["test"]
        ]
        rows.append(
            {
                "threshold": round(threshold, 3),
                "channels": [group.norm.num_features for group in network.channel_groups],
                "multiplications": {
                    "cnn": count_multiplications(network.front_end),
                    "all": count_multiplications(network),
                },
                "weights": sum(weight.numel() for weight in network.parameters()),
                "word_error": compute_percentage(errors),
            }
        )
    return rows


def measure_readers(
    splits: dict[str, list[GridSentence]], data_directory: Path, weights_directory: Path, draw_count: int
) -> dict:
    unseen_sentences = splits["s2"] + splits["s4"]
    add_word_timings(unseen_sentences, data_directory)
    test_sentences = splits["test"]
    aligned_s4_sentences = [sentence for sentence in splits["s4"] if sentence.words]
    results = {
        "clips": {split: len(splits[split]) for split in ("test", "s2", "s4")},
        "bytes": sum(path.stat().st_size for path in weights_directory.iterdir()),
        **{f"s1 {engine}": measure_accuracy(test_sentences, engine, weights_directory) for engine in ENGINES},
        **{f"unseen {engine}": measure_accuracy(unseen_sentences, engine, weights_directory) for engine in ENGINES},
        "s4 enrolled": {
            engine: measure_enrolment(aligned_s4_sentences, engine, weights_directory, draw_count) for engine in ENGINES
        },
        "listening": measure_fusion(
            test_sentences, corpus.load_noises(data_directory, held_out=True), weights_directory
        ),
    }
    live_outcomes = run_live_trials(LipReader(weights_directory=weights_directory), test_sentences, DIGIT_SLOT)
    results["live s1"] = {name: compute_percentage(outcomes) for name, outcomes in live_outcomes.items()}
    for examples_per_word in (5, 8):
        results[f"live s4, {examples_per_word} examples"] = measure_live_enrolment(
            aligned_s4_sentences, weights_directory, max(draw_count // 10, 1), examples_per_word
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of grid/ and noise/")
    parser.add_argument("--work", type=Path, default=Path("build/senses"), help="the cache directory for mouth crops")
    parser.add_argument("--weights", type=Path, default=WEIGHTS_DIRECTORY)
    parser.add_argument("--draws", type=int, default=60, help="the number of random enrolment sets")
    parser.add_argument("--pruning", type=int, metavar="STEPS", help="measure pruning instead; needs torch")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    splits = corpus.load_sentences(args.data, args.work)
    if args.pruning:
        results = {"pruning": measure_pruning(splits, args.work, args.pruning)}
    else:
        results = measure_readers(splits, args.data, args.weights, args.draws)
    print(json.dumps(results) if args.json else "\n".join(f"{name}: {value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
