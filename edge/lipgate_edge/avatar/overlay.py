"""Compositing of captions and status badges over any avatar."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lipgate_edge.avatar.base import Avatar, PixelPatch, Pixels, RgbaLayer
from lipgate_edge.avatar.captions import CaptionPage, CaptionRenderer, draw_backdrop
from lipgate_edge.avatar.idle_animation import AvatarState
from lipgate_edge.boxes import Box, get_relative_box, get_slices, intersect_boxes, unite_boxes
from lipgate_models.array_types import FloatArray

type _IconPainter = Callable[[ImageDraw.ImageDraw], None]

_ICON_CANVAS_SIZE = (240, 240)
_MIN_BADGE_SIDE_PX = 26


class Overlay:
    """An avatar with a caption at the bottom, a state badge at the top left and a disconnection badge at the top right.

    `changed` is the region that the last `render` modified, or None.
    """

    def __init__(self, avatar: Avatar, font_path: Path | None = None) -> None:
        self.size = avatar.size
        self.changed: Box | None = None
        self._avatar = avatar
        self._caption_renderer = CaptionRenderer(self.size, font_path)
        self._paginate_caption = lru_cache(maxsize=1)(self._caption_renderer.paginate_text)
        self._frame: Pixels = np.zeros((self.size[1], self.size[0], 3), np.uint8)
        self._content: tuple[CaptionPage | None, _IconPainter | None, bool] | None = None  # what `_layers` shows
        self._layers: list[RgbaLayer] = []

    def render(
        self,
        motion: FloatArray,
        caption: str = "",
        elapsed: float = 0.0,
        state: AvatarState = "idle",
        disconnected: bool = False,
    ) -> Pixels:
        """Return a (height, width, 3) RGB frame in a reused buffer.

        `elapsed` is the number of seconds since the caption began, and selects the page of a long caption.
        """
        patch = self.render_patch(motion, caption, elapsed, state, disconnected)
        if patch:
            patch.copy_to(self._frame)
        self.changed = patch.box if patch else None
        return self._frame

    def render_patch(
        self, motion: FloatArray, caption: str, elapsed: float, state: AvatarState, disconnected: bool
    ) -> PixelPatch | None:
        """Return only what changed since the previous call. A caller uses either this method or `render`."""
        avatar_frame = self._avatar.render(motion)
        dirty_box = self._avatar.changed if self._content else (0, 0, *self.size)
        page = self._get_current_page(caption, elapsed) if caption else None
        content = page, _STATE_ICONS.get(state), disconnected or state == "away"
        if content != self._content:
            previous_layers = self._layers
            self._content = content
            self._layers = self._create_layers(*content)
            dirty_box = unite_boxes(dirty_box, *(layer.box for layer in previous_layers + self._layers))
        if not dirty_box:
            return None
        pixels = avatar_frame[get_slices(dirty_box)].copy()
        for layer in self._layers:
            if covered_box := intersect_boxes(layer.box, dirty_box):
                region = get_slices(get_relative_box(covered_box, dirty_box))
                image = Image.fromarray(pixels[region])
                layer.paste_onto(image, covered_box)
                pixels[region] = np.asarray(image)
        return PixelPatch(pixels, dirty_box)

    def _get_current_page(self, caption: str, elapsed_s: float) -> CaptionPage | None:
        started_pages = [page for page in self._paginate_caption(caption) if page.start_s <= max(elapsed_s, 0)]
        return started_pages[-1] if started_pages else None

    def _create_layers(
        self, page: CaptionPage | None, state_icon: _IconPainter | None, disconnected: bool
    ) -> list[RgbaLayer]:
        """Return the caption and the badges, omitting any that does not fit in the frame."""
        width, height = self.size
        badge_side = max(_MIN_BADGE_SIDE_PX, min(self.size) // 11)
        margin = min(self.size) // 36
        positioned_images = []
        if page:
            image = self._caption_renderer.draw_page(page)
            positioned_images.append((image, (width - image.width) // 2, height - image.height - margin))
        if state_icon:
            positioned_images.append((_draw_badge(state_icon, badge_side), margin, margin))
        if disconnected:
            image = _draw_badge(_draw_disconnected_icon, badge_side)
            positioned_images.append((image, width - badge_side - margin, margin))
        layers = [RgbaLayer(image, (x, y, x + image.width, y + image.height)) for image, x, y in positioned_images]
        return [layer for layer in layers if intersect_boxes(layer.box, (0, 0, width, height)) == layer.box]


@lru_cache(maxsize=8)
def _draw_badge(draw_icon: _IconPainter, side_px: int) -> Image.Image:
    mask = Image.new("L", _ICON_CANVAS_SIZE)
    draw_icon(ImageDraw.Draw(mask))
    badge = draw_backdrop((side_px, side_px), side_px // 2)
    badge.paste("white", mask=mask.resize((side_px, side_px), Image.Resampling.BOX))
    return badge


def _draw_microphone_icon(draw: ImageDraw.ImageDraw) -> None:
    draw.rounded_rectangle((96, 48, 144, 140), radius=24, fill=255)
    draw.arc((72, 70, 168, 166), start=0, end=180, fill=255, width=11)
    draw.line((120, 162, 120, 192), fill=255, width=11)


def _draw_ellipsis_icon(draw: ImageDraw.ImageDraw) -> None:
    for x in (70, 120, 170):
        draw.ellipse((x - 16, 104, x + 16, 136), fill=255)


def _draw_disconnected_icon(draw: ImageDraw.ImageDraw) -> None:
    """Draw a crossed-out cloud."""
    draw.rounded_rectangle((44, 108, 198, 166), radius=29, fill=220)
    draw.ellipse((74, 68, 164, 158), fill=220)
    draw.line((68, 56, 184, 184), fill=0, width=34)
    draw.line((68, 56, 184, 184), fill=220, width=12)


_STATE_ICONS: dict[AvatarState, _IconPainter] = {"listening": _draw_microphone_icon, "thinking": _draw_ellipsis_icon}
