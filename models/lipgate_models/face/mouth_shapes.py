"""The nine cartoon mouth shapes of Rhubarb Lip Sync, selected so that each is held long enough to be seen."""

from collections.abc import Iterable, Iterator

import numpy as np

from lipgate_models.array_types import BoolArray, DoubleArray, FloatArray, IndexArray
from lipgate_models.face import visemes
from lipgate_models.rig import Channel

VISEMES_BY_SHAPE = {
    "A": ["PP"],
    "B": ["DD", "kk", "CH", "SS", "ih", "TH"],
    "C": ["E"],
    "D": ["aa"],
    "E": ["oh", "RR"],
    "F": ["ou"],
    "G": ["FF"],
    "H": ["nn"],
    "X": ["sil"],
}
NAMES = tuple(VISEMES_BY_SHAPE)
EXTENDED_SHAPES = "GHX"  # optional in a character's artwork
PRESTON_BLAIR_NAMES = dict(zip(NAMES, ("MBP", "etc", "E", "AI", "O", "U", "FV", "L", "rest"), strict=True))
MIN_HOLD_FRAMES = 4

_FALLBACK_SHAPES = {"G": "B", "H": "C", "X": "A"}
_VISEME_ORDER = [visemes.NAMES.index(viseme) for group in VISEMES_BY_SHAPE.values() for viseme in group]
_GROUP_OFFSETS = np.cumsum([0, *map(len, VISEMES_BY_SHAPE.values())])[:-1]
_MAX_CLOSURE_GAP = 0.1
_MIN_CLOSURE_PRESS = 0.2
# Costs are in the unit of `visemes.compute_distances`.
_TRANSITION_COST = 0.1
_LIVE_TRANSITION_COST = 0.02
_MISSED_CLOSURE_COST = 5.0
_DECODING_WINDOW_FRAMES = 3000
_WINDOW_OVERLAP_FRAMES = 100


def detect_closures(motion: FloatArray) -> BoolArray:
    """Return True for each frame in which the lips meet for a p, b or m."""
    return (motion[..., Channel.GAP] < _MAX_CLOSURE_GAP) & (motion[..., Channel.PRESS] > _MIN_CLOSURE_PRESS)


def select_shape(motion: FloatArray, current_shape: str = "X", extended_shapes: str = EXTENDED_SHAPES) -> str:
    """Return the shape for one live frame, with hysteresis in favour of `current_shape`."""
    shapes = _resolve_shapes(extended_shapes)
    is_current = np.array([shape == current_shape for shape in shapes])
    costs = _compute_costs(motion[None])[0] - _LIVE_TRANSITION_COST * is_current
    return shapes[int(costs.argmin())]


def generate_cues(
    motion_blocks: Iterable[FloatArray], extended_shapes: str = EXTENDED_SHAPES
) -> Iterator[tuple[int, str]]:
    """Yield (first frame index, shape) at each change of shape, for blocks of motion at 50 frames a second."""
    shapes = _resolve_shapes(extended_shapes)
    frame_offset = 0
    current_shape = ""
    for path in _decode_blocks(motion_blocks):
        for index in np.flatnonzero(np.diff(path, prepend=-1)).tolist():
            if shapes[path[index]] != current_shape:
                current_shape = shapes[path[index]]
                yield frame_offset + index, current_shape
        frame_offset += len(path)


def _resolve_shapes(extended_shapes: str) -> list[str]:
    """Return `NAMES`, with a fallback for each extended shape that is not in `extended_shapes`."""
    return [name if name in extended_shapes else _FALLBACK_SHAPES.get(name, name) for name in NAMES]


def _compute_costs(motion: FloatArray) -> DoubleArray:
    distances = visemes.compute_distances(motion)[:, _VISEME_ORDER]
    costs = np.minimum.reduceat(distances, _GROUP_OFFSETS, axis=1).astype(np.float64)
    costs[detect_closures(motion), NAMES.index("A")] -= _MISSED_CLOSURE_COST
    return costs


def _decode_blocks(motion_blocks: Iterable[FloatArray]) -> Iterator[IndexArray]:
    """Yield the shape index of every frame, one window at a time, so that memory use is constant."""
    costs = np.empty((0, len(NAMES)))
    initial_shape = None
    for motion in motion_blocks:
        costs = np.concatenate([costs, _compute_costs(motion)])
        while len(costs) >= _DECODING_WINDOW_FRAMES:
            path = _find_cheapest_path(costs[:_DECODING_WINDOW_FRAMES], initial_shape)
            final_count = _DECODING_WINDOW_FRAMES - _WINDOW_OVERLAP_FRAMES
            while path[final_count - MIN_HOLD_FRAMES] != path[final_count - 1]:
                final_count += 1
            yield path[:final_count]
            costs = costs[final_count:]
            initial_shape = int(path[final_count - 1])
    if len(costs) >= MIN_HOLD_FRAMES:
        yield _find_cheapest_path(costs, initial_shape)
    else:
        yield np.full(len(costs), NAMES.index("X"))


def _find_cheapest_path(costs: DoubleArray, initial_shape: int | None) -> IndexArray:
    """Run Viterbi decoding with a minimum duration. `initial_shape` has already been held for that duration."""
    frame_count = len(costs)
    cumulative = np.concatenate([np.zeros((1, len(NAMES))), costs.cumsum(0)])
    # entry_costs[t + MIN_HOLD_FRAMES, s] + cumulative[u, s] is the cost of the first u frames,
    # if their last cue is shape s and starts at frame t.
    entry_costs = np.full((frame_count + 1 + MIN_HOLD_FRAMES, len(NAMES)), np.inf)
    if initial_shape is not None:
        entry_costs[0, initial_shape] = 0
    entry_costs[MIN_HOLD_FRAMES] = _TRANSITION_COST
    min_entry_cost = entry_costs[0]
    exit_costs = np.empty_like(cumulative)
    for start in range(1, frame_count + 1, MIN_HOLD_FRAMES):
        stop = min(start + MIN_HOLD_FRAMES, frame_count + 1)
        running_min = np.minimum(np.minimum.accumulate(entry_costs[start:stop]), min_entry_cost)
        min_entry_cost = running_min[-1]
        exit_costs[start:stop] = running_min + cumulative[start:stop]
        entry_costs[start + MIN_HOLD_FRAMES : stop + MIN_HOLD_FRAMES] = (
            exit_costs[start:stop].min(1, keepdims=True) + _TRANSITION_COST - cumulative[start:stop]
        )
    path = np.empty(frame_count, np.intp)
    end = frame_count
    while end > 0:
        shape = exit_costs[end].argmin()
        start = int(entry_costs[: end + 1, shape].argmin()) - MIN_HOLD_FRAMES
        path[max(start, 0) : end] = shape
        end = start
    return path
