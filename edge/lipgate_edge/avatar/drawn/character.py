"""Assembly of the drawn character, with incremental redrawing of the regions that moved."""

import cmath
import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
from PIL import Image

from lipgate_edge.avatar.base import PixelPatch, Pixels, sanitise_motion
from lipgate_edge.avatar.drawn.body import BODY_BOTTOM_Y, build_body_parts
from lipgate_edge.avatar.drawn.canvas import Canvas
from lipgate_edge.avatar.drawn.colours import WHITE, mix_colours, parse_colour, scale_colour
from lipgate_edge.avatar.drawn.curves import SimilarityTransform, make_ellipse
from lipgate_edge.avatar.drawn.eyes import BROWS_BOUNDS, EYES_BOUNDS, EyeRenderer
from lipgate_edge.avatar.drawn.hair import build_hair_parts
from lipgate_edge.avatar.drawn.head import build_face_parts, build_glasses_parts, build_nose_parts
from lipgate_edge.avatar.drawn.mouth import MAX_CHIN_DROP, MOUTH_BOUNDS, MOUTH_CHANNELS, MouthRenderer
from lipgate_edge.avatar.drawn.sprites import Shading, Sprite, apply_shadings, rasterise_parts
from lipgate_edge.avatar.theme import BackgroundTheme, Theme
from lipgate_edge.boxes import Box, Size, get_relative_box, get_slices, intersect_boxes, unite_boxes
from lipgate_models.array_types import FloatArray
from lipgate_models.rig import HEAD_RANGE_RAD, Channel

_ROLL_PIVOT = 130j
_JAW_BOUNDS = (-110, 80, 110, 165)  # the region of the face that stretches when the jaw opens
_JAW_MARGIN = 2

# Distance from the head's axis towards the viewer, in design units. Yaw and pitch shift a layer in proportion to it.
_NAPE_DEPTH = 22
_SKULL_DEPTH = 40
_FEATURES_DEPTH = 78
_GLASSES_DEPTH = 82
_NOSE_DEPTH = 96

# Motion is quantised to steps of at most one pixel, so that sub-pixel changes cause no redraw.
_QUANTISATION_LEVELS = np.full(len(Channel), 64, np.float32)
_QUANTISATION_LEVELS[Channel.JAW] = 24
_QUANTISATION_LEVELS[[Channel.BROW, Channel.BLINK]] = 16

_HEAD_CHANNELS = {Channel.YAW, Channel.PITCH, Channel.ROLL}
_EYE_CHANNELS = (Channel.BLINK, Channel.SMILE, Channel.WORRY, Channel.GAZE_X, Channel.GAZE_Y)
_UPPER_FACE_CHANNELS = (*_EYE_CHANNELS, Channel.BROW)
_MAX_CACHED_PATCHES = 18
_GRADIENT_REDUCTION = 8  # the gradient is smooth, so it is rendered at a reduced resolution


class _PatchCache:
    """A least-recently-used cache of one region's patches, keyed by the values of the channels that affect it."""

    def __init__(self, channels: Sequence[int], render_patch: Callable[[], PixelPatch]) -> None:
        self._get_key = itemgetter(*channels)
        self._render_patch = render_patch
        self._patches: dict[object, PixelPatch] = {}

    def get_patch(self, motion: list[float]) -> PixelPatch:
        key = self._get_key(motion)
        patch = self._patches.pop(key, None) or self._render_patch()
        self._patches[key] = patch
        if len(self._patches) > _MAX_CACHED_PATCHES:
            del self._patches[next(iter(self._patches))]
        return patch

    def clear(self) -> None:
        self._patches.clear()


def compute_framing(size: Size) -> SimilarityTransform:
    """Return the transform that fits the head and shoulders in a frame. A small frame shows a closer view."""
    width, height = size
    zoom = min(1, max(0, (480 - min(size)) / 240))
    scale = min(height / (548 - 56 * zoom), width / (440 - 50 * zoom))
    eye_level = max(0.465 * min(height, 640 * scale), 0.4 * height, height - BODY_BOTTOM_Y * scale)
    return SimilarityTransform(scale, complex(width / 2, eye_level))


class DrawnAvatar:
    """The built-in character in a theme. `background` is an RGB image of `size` that replaces the gradient."""

    def __init__(self, theme: Theme, size: Size, background: Image.Image | None = None) -> None:
        self.size = size
        self.changed: Box | None = None
        self._frame: Pixels = np.empty((size[1], size[0], 3), np.uint8)
        self._frame_box = (0, 0, *size)
        self._framing = compute_framing(size)
        self._background = background or _render_gradient(theme.background, size, self._framing)
        self._body_layer = rasterise_parts(build_body_parts(theme), self._framing, self._frame_box)

        scale = abs(self._framing.factor)
        hair = build_hair_parts(theme.hair)
        face_parts = build_face_parts(theme.face, hair.front_outlines, show_ears=not hair.nape)
        glasses_colour = theme.face.glasses
        self._nape_sprites = [Sprite(scale, hair.nape)] if hair.nape else []
        self._skull_sprite = Sprite(scale, hair.back, face_parts, hair.front)
        self._jaw_sprite = Sprite(scale, face_parts, clip_rectangle=_JAW_BOUNDS)
        self._nose_sprite = Sprite(scale, build_nose_parts(theme.face))
        self._glasses_sprites = (
            [Sprite(scale, build_glasses_parts(parse_colour(glasses_colour)))] if glasses_colour else []
        )
        self._eye_renderer = EyeRenderer(theme, scale)
        self._mouth_renderer = MouthRenderer(theme.face)

        self._chin_cache = _PatchCache([Channel.JAW], self._render_chin)
        self._eyes_cache = _PatchCache(_EYE_CHANNELS, self._render_eyes)
        self._upper_face_cache = _PatchCache(_UPPER_FACE_CHANNELS, self._render_upper_face)
        self._head_box = self._frame_box  # makes the first frame a full redraw
        self._motion = [math.nan] * len(Channel)  # quantised; NaN differs from every value
        self._input_bytes = b""

    def render(self, motion: FloatArray) -> Pixels:
        self.changed = None
        input_bytes = motion.tobytes()
        if input_bytes == self._input_bytes:
            return self._frame
        quantised = (np.rint(sanitise_motion(motion) * _QUANTISATION_LEVELS) / _QUANTISATION_LEVELS).tolist()
        changed_channels = {channel for channel, value in enumerate(quantised) if value != self._motion[channel]}
        self._input_bytes = input_bytes
        self._motion = quantised

        dirty_boxes = []
        if changed_channels & _HEAD_CHANNELS:
            self._update_head_pose()
            dirty_boxes.append(self._head_patch.box)
        else:
            if not changed_channels.isdisjoint(_UPPER_FACE_CHANNELS):
                dirty_boxes.append(self._upper_face_box)
            if Channel.JAW in changed_channels:
                dirty_boxes.append(self._chin_box)
            elif changed_channels & MOUTH_CHANNELS:
                dirty_boxes.append(self._mouth_box)
        self.changed = unite_boxes(*map(self._redraw_region, dirty_boxes))
        return self._frame

    def _get_layer_transform(self, depth: float) -> SimilarityTransform:
        """Return the transform of a head layer: roll is a rotation, and yaw and pitch are parallax."""
        yaw, pitch, roll = (HEAD_RANGE_RAD * value for value in self._motion[Channel.YAW :])
        rotation = cmath.exp(1j * roll)
        scale, origin = self._framing
        rolled = SimilarityTransform(scale * rotation, origin + scale * (_ROLL_PIVOT - _ROLL_PIVOT * rotation))
        return rolled.translate_by(depth * complex(yaw, 0.7 * pitch))

    def _update_head_pose(self) -> None:
        """Recompute all that depends on yaw, pitch and roll: transforms, regions, and the head without its features."""
        for cache in (self._chin_cache, self._eyes_cache, self._upper_face_cache):
            cache.clear()
        self._skull_transform = self._get_layer_transform(_SKULL_DEPTH)
        self._features_transform = self._get_layer_transform(_FEATURES_DEPTH)

        self._eyes_box = self._features_transform.map_rectangle(*EYES_BOUNDS)
        brows_box = self._features_transform.map_rectangle(*BROWS_BOUNDS)
        self._upper_face_box = unite_boxes(self._eyes_box, brows_box) or self._eyes_box
        left, top, right, bottom = _JAW_BOUNDS
        jaw_box = self._skull_transform.map_rectangle(
            left - _JAW_MARGIN, top - _JAW_MARGIN, right + _JAW_MARGIN, bottom + _JAW_MARGIN + MAX_CHIN_DROP
        )
        self._mouth_box = self._features_transform.map_rectangle(*MOUTH_BOUNDS)
        self._chin_box = unite_boxes(jaw_box, self._mouth_box) or jaw_box

        nape_layers = [sprite.render_layer(self._get_layer_transform(_NAPE_DEPTH)) for sprite in self._nape_sprites]
        skull_layer = self._skull_sprite.render_layer(self._skull_transform)
        nose_layer = self._nose_sprite.render_layer(self._get_layer_transform(_NOSE_DEPTH))
        self._glasses_layers = [
            sprite.render_layer(self._get_layer_transform(_GLASSES_DEPTH)) for sprite in self._glasses_sprites
        ]
        head_box = (
            unite_boxes(self._chin_box, skull_layer.box, *(layer.box for layer in nape_layers)) or skull_layer.box
        )
        dirty_box = unite_boxes(self._head_box, head_box) or head_box
        self._head_box = head_box

        image = self._background.crop(dirty_box)
        for layer in (*nape_layers, self._body_layer, skull_layer, nose_layer):
            layer.paste_onto(image, dirty_box)
        self._eyes_background = image.crop(get_relative_box(self._eyes_box, dirty_box))
        for layer in self._glasses_layers:
            layer.paste_onto(image, dirty_box)
        self._chin_background = image.crop(get_relative_box(self._chin_box, dirty_box))
        self._head_patch = PixelPatch(np.asarray(image), dirty_box)

    def _render_eyes(self) -> PixelPatch:
        image = self._eyes_background.copy()
        self._eye_renderer.draw_eyes(image, self._features_transform.crop_to(self._eyes_box), self._motion)
        for layer in self._glasses_layers:
            layer.paste_onto(image, self._eyes_box)
        return PixelPatch(np.asarray(image), self._eyes_box)

    def _render_upper_face(self) -> PixelPatch:
        box = self._upper_face_box
        pixels = self._head_patch.pixels[get_slices(get_relative_box(box, self._head_patch.box))].copy()
        pixels[get_slices(get_relative_box(self._eyes_box, box))] = self._eyes_cache.get_patch(self._motion).pixels
        with Canvas(pixels, self._features_transform.crop_to(box)) as canvas:
            self._eye_renderer.draw_brows(canvas, self._motion)
        return PixelPatch(pixels, box)

    def _render_chin(self) -> PixelPatch:
        image = self._chin_background.copy()
        if jaw := self._motion[Channel.JAW]:
            jaw_layer = self._jaw_sprite.render_layer(self._skull_transform, stretch=MAX_CHIN_DROP * jaw)
            jaw_layer.paste_onto(image, self._chin_box)
        return PixelPatch(np.asarray(image), self._chin_box)

    def _redraw_region(self, dirty_box: Box) -> Box | None:
        """Redraw the part of `dirty_box` that is within the frame, and return that part."""
        box = intersect_boxes(dirty_box, self._frame_box)
        if not box:
            return None
        if dirty_box == self._head_patch.box:
            self._head_patch.copy_to(self._frame, box)
        if intersect_boxes(box, self._chin_box):
            self._chin_cache.get_patch(self._motion).copy_to(self._frame, box)
        if intersect_boxes(box, self._upper_face_box):
            self._upper_face_cache.get_patch(self._motion).copy_to(self._frame, box)
        if mouth_box := intersect_boxes(box, self._mouth_box):
            with Canvas(self._frame[get_slices(mouth_box)], self._features_transform.crop_to(mouth_box)) as canvas:
                self._mouth_renderer.draw_mouth(canvas, self._motion)
        return box


def _render_gradient(background: BackgroundTheme, size: Size, framing: SimilarityTransform) -> Image.Image:
    """Return a vertical gradient with a glow behind the head."""
    top_colour = parse_colour(background.top)
    width = math.ceil(size[0] / _GRADIENT_REDUCTION)
    height = math.ceil(size[1] / _GRADIENT_REDUCTION)
    column = np.linspace(top_colour, parse_colour(background.bottom), height).round().astype(np.uint8)
    image = Image.fromarray(column[:, None]).resize((width, height))
    glow_colour = mix_colours(scale_colour(top_colour, 1.5, 1.5, 1.5), WHITE, 0.08)
    glow = Shading(make_ellipse(0, 10, 250, 250), glow_colour, opacity=0.5, blur=70)
    transform = SimilarityTransform(framing.factor / _GRADIENT_REDUCTION, framing.origin / _GRADIENT_REDUCTION)
    apply_shadings(image, (0, 0, width, height), transform, [glow])
    return image.resize(size, Image.Resampling.BILINEAR)
