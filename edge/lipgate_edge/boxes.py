"""Axis-aligned rectangles in pixel coordinates."""

type Size = tuple[int, int]  # width, height
type Box = tuple[int, int, int, int]  # left, top, right, bottom; right and bottom are exclusive


def unite_boxes(*boxes: Box | None) -> Box | None:
    """Return the bounding box of the arguments that are not None, or None if all are."""
    present_boxes = [box for box in boxes if box]
    if not present_boxes:
        return None
    lefts, tops, rights, bottoms = zip(*present_boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def intersect_boxes(first: Box, second: Box) -> Box | None:
    """Return the intersection, or None if it is empty."""
    left = max(first[0], second[0])
    top = max(first[1], second[1])
    right = min(first[2], second[2])
    bottom = min(first[3], second[3])
    return (left, top, right, bottom) if left < right and top < bottom else None


def get_relative_box(box: Box, crop_box: Box) -> Box:
    """Return `box` in the coordinates of an image that was cropped at `crop_box`."""
    return box[0] - crop_box[0], box[1] - crop_box[1], box[2] - crop_box[0], box[3] - crop_box[1]


def get_box_size(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def get_slices(box: Box) -> tuple[slice, slice]:
    """Return the row and column slices that select `box` from a pixel array."""
    return slice(box[1], box[3]), slice(box[0], box[2])
