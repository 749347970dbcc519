"""Caption layout: font selection, line wrapping and pagination."""

import logging
import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import batched, filterfalse
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

from lipgate_edge.boxes import Size
from lipgate_errors import InputError

log = logging.getLogger(__name__)

MAX_CAPTION_CHARACTERS = 1000

# File name and face index. Pillow searches the system's font directories. Face 2 of Noto CJK is Simplified Chinese.
_NOTO_CJK_FONT = ("NotoSansCJK-Regular.ttc", 2)
_SYSTEM_FONTS = (
    ("NotoSans-Regular.ttf", 0),
    _NOTO_CJK_FONT,
    ("wqy-microhei.ttc", 0),
    ("wqy-zenhei.ttc", 0),
    ("DejaVuSans.ttf", 0),
    ("DroidSansFallbackFull.ttf", 0),
    ("Hiragino Sans GB.ttc", 0),
    ("msyh.ttc", 0),
    ("Arial Unicode.ttf", 0),
)
_CJK_RANGES = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"  # a line may break after any of these characters
_OPENING_PUNCTUATION = "（《「『【“"
_CLOSING_PUNCTUATION = "，。、；：？！）》」』】”’…"
_WORD_PATTERN = re.compile(
    f"[{_OPENING_PUNCTUATION}]?(?:[{_CJK_RANGES}]|[^ {_CJK_RANGES}]+)[{_CLOSING_PUNCTUATION}]* ?"
)
_ASCII_SUBSTITUTES = str.maketrans({"–": "-", "—": "-", "ß": "ss", "€": "EUR"})
_EMOJI_CATEGORIES = ("So", "Sk")  # Unicode categories of emoji and of their skin tone modifiers
_EMOJI_COMPONENTS = "\ufe0e\ufe0f\u20e3"  # the text and emoji presentation selectors, and the keycap
_NONCHARACTER = "\U0010ffff"  # every font renders it as its missing-character glyph

# Typical speech rates, which determine how long a page is shown.
_LETTERS_PER_SECOND = 15
_CJK_CHARACTERS_PER_SECOND = 4.5

_MIN_FONT_SIZE_PX = 14
_MAX_LINE_WIDTH_EM = 36
_MIN_PORTRAIT_RATIO = 1.2  # height / width
_BACKDROP_COLOUR = (18, 22, 32)
_BACKDROP_ALPHA = 200


@dataclass(frozen=True)
class CaptionPage:
    lines: tuple[str, ...]
    font: FreeTypeFont
    start_s: float  # relative to the start of the caption


class CaptionRenderer:
    """Lays out and draws captions for frames of one size. Raises InputError if `font_path` is not a font."""

    def __init__(self, size: Size, font_path: Path | None = None) -> None:
        width, height = size
        self._font_size = max(_MIN_FONT_SIZE_PX, round(min(width, height) / 19))
        self._max_line_width = min(width - 2 * self._font_size, _MAX_LINE_WIDTH_EM * self._font_size)
        self._lines_per_page = 3 if height > _MIN_PORTRAIT_RATIO * width else 2
        self._font_candidates: list[tuple[str | None, int]] = [(None, 0), *_SYSTEM_FONTS]
        if font_path:
            if not _load_font(str(font_path), 0, self._font_size):
                raise InputError(f"cannot open the font {font_path}: specify a .ttf, .otf or .ttc file")
            self._font_candidates.insert(0, (str(font_path), 0))

    def paginate_text(self, text: str) -> list[CaptionPage]:
        """Split the first MAX_CAPTION_CHARACTERS of `text` into pages that are timed at a typical speech rate."""
        text = unicodedata.normalize("NFC", " ".join(text[:MAX_CAPTION_CHARACTERS].split()))
        font, text = self._select_font("".join(filter(str.isprintable, text)))
        pages = []
        start_s = 0.0
        for lines in batched(self._wrap_text(text, font), self._lines_per_page, strict=False):
            pages.append(CaptionPage(lines, font, start_s))
            start_s += _estimate_speech_seconds(" ".join(lines))
        return pages

    def draw_page(self, page: CaptionPage) -> Image.Image:
        """Return an RGBA image of white text on a translucent backdrop."""
        line_height = round(self._font_size * 1.28)
        padding = round(self._font_size * 0.3)
        width = round(max(map(page.font.getlength, page.lines))) + 4 * padding
        image = draw_backdrop((width, line_height * len(page.lines) + 2 * padding), self._font_size // 2)
        draw = ImageDraw.Draw(image)
        for index, line in enumerate(page.lines):
            baseline = padding + index * line_height + self._font_size
            draw.text((width / 2, baseline), line, "white", page.font, "ms")
        return image

    def _select_font(self, text: str) -> tuple[FreeTypeFont, str]:
        """Return the first font that covers `text`, or else the best one, and the text to draw with it."""
        missing_by_font: dict[FreeTypeFont, set[str]] = {}
        for file_name, face_index in self._font_candidates:
            if font := _load_font(file_name, face_index, self._font_size):
                missing_by_font[font] = {character for character in set(text) if not _has_glyph(font, character)}
                if not missing_by_font[font]:
                    return font, text
        missing_text_by_font = {font: set(filterfalse(_is_emoji, missing)) for font, missing in missing_by_font.items()}
        best_font = min(missing_by_font, key=lambda font: (len(missing_text_by_font[font]), len(missing_by_font[font])))
        if missing_text_by_font[best_font]:
            _warn_of_missing_glyphs_once(has_cjk_font=_load_font(*_NOTO_CJK_FONT, self._font_size) is not None)
        substitutes = {ord(character): _get_substitute(character) for character in missing_by_font[best_font]}
        return best_font, text.translate(substitutes)

    def _wrap_text(self, text: str, font: FreeTypeFont) -> list[str]:
        lines = [""]
        line_width = 0.0
        for word in _WORD_PATTERN.findall(text):
            fits_one_line = font.getlength(word.rstrip()) <= self._max_line_width
            for fragment in [word] if fits_one_line else list(word):
                if lines[-1] and line_width + font.getlength(fragment.rstrip()) > self._max_line_width:
                    lines.append("")
                    line_width = 0.0
                lines[-1] += fragment
                line_width += font.getlength(fragment)
        return [line.strip() for line in lines if line.strip()]


def draw_backdrop(size: Size, corner_radius: int) -> Image.Image:
    """Return the translucent rounded rectangle that lies behind a caption or a badge."""
    mask = Image.new("L", (size[0] * 2, size[1] * 2))  # supersampled for anti-aliasing
    bounds = (0, 0, mask.width - 1, mask.height - 1)
    ImageDraw.Draw(mask).rounded_rectangle(bounds, corner_radius * 2, _BACKDROP_ALPHA)
    image = Image.new("RGBA", size, _BACKDROP_COLOUR)
    image.putalpha(mask.reduce(2))
    return image


def _estimate_speech_seconds(text: str) -> float:
    cjk_count = len(re.findall(f"[{_CJK_RANGES}]", text))
    return cjk_count / _CJK_CHARACTERS_PER_SECOND + (len(text) - cjk_count) / _LETTERS_PER_SECOND


@lru_cache(maxsize=32)
def _load_font(file_name: str | None, face_index: int, size_px: int) -> FreeTypeFont | None:
    """Return the font, or None if it cannot be opened. A `file_name` of None selects Pillow's built-in font."""
    try:
        font = ImageFont.truetype(file_name, size_px, face_index) if file_name else ImageFont.load_default(size_px)
    except OSError:
        return None
    return font if isinstance(font, FreeTypeFont) else None


@lru_cache(maxsize=4096)
def _hash_glyph(font: FreeTypeFont, character: str) -> int:
    return hash(bytes(font.getmask(character)))


def _has_glyph(font: FreeTypeFont, character: str) -> bool:
    return character == " " or _hash_glyph(font, character) != _hash_glyph(font, _NONCHARACTER)


@cache
def _warn_of_missing_glyphs_once(has_cjk_font: bool) -> None:
    installation_hint = "" if has_cjk_font else ", or install fonts-noto-cjk"
    log.warning("no font has every character of a caption: set `font` under [avatar]%s", installation_hint)


def _is_emoji(character: str) -> bool:
    return character in _EMOJI_COMPONENTS or unicodedata.category(character) in _EMOJI_CATEGORIES


def _get_substitute(character: str) -> str:
    """Return an ASCII equivalent, an empty string for an emoji, or else `character`, which renders as a box."""
    decomposed = unicodedata.normalize("NFKD", character.translate(_ASCII_SUBSTITUTES))
    if ascii_text := decomposed.encode("ascii", "ignore").decode():
        return ascii_text
    is_combining_mark = unicodedata.category(character) == "Mn"
    return "" if is_combining_mark or _is_emoji(character) else character
