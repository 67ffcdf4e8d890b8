"""Parsing of an AVIF file's crop box (the `clap` property), which Pillow does not apply."""

import struct
from collections.abc import Iterator

_BOX_HEADER_BYTES = 8  # a box's size and type
_VERSION_AND_FLAGS_BYTES = 4  # the start of a FullBox's payload


def read_avif_crop_box(content: bytes, width: int, height: int) -> tuple[int, int, int, int]:
    """Return the crop box (left, top, right, bottom) of the AVIF file `content`, before rotation.

    If the file has no valid crop box, return the full `width` × `height` image.
    """
    full_box = 0, 0, width, height
    clap = dict(_read_primary_item_properties(content)).get(b"clap")
    if clap is None:
        return full_box
    # Four fractions: the crop's width and height, and its center's offset from the image's center.
    fields = struct.unpack(">4IiIiI", clap)
    numerators, denominators = fields[::2], fields[1::2]
    if 0 in denominators:
        return full_box
    crop_width, crop_height, x_offset, y_offset = (
        numerator / denominator
        for numerator, denominator in zip(numerators, denominators, strict=True)
    )
    left = round((width - crop_width) / 2 + x_offset)
    top = round((height - crop_height) / 2 + y_offset)
    right, bottom = left + round(crop_width), top + round(crop_height)
    if 0 <= left < right <= width and 0 <= top < bottom <= height:
        return left, top, right, bottom
    return full_box


def _read_primary_item_properties(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    file_boxes = dict(_parse_boxes(content))
    meta_boxes = dict(_parse_boxes(file_boxes.get(b"meta", b"")[_VERSION_AND_FLAGS_BYTES:]))
    iprp_boxes = dict(_parse_boxes(meta_boxes.get(b"iprp", b"")))
    if not (b"pitm" in meta_boxes and b"ipco" in iprp_boxes and b"ipma" in iprp_boxes):
        return
    primary_item_id = int.from_bytes(meta_boxes[b"pitm"][_VERSION_AND_FLAGS_BYTES:])
    properties = list(_parse_boxes(iprp_boxes[b"ipco"]))
    for item_id, property_index in _parse_associations(iprp_boxes[b"ipma"]):
        if item_id == primary_item_id and property_index > 0:
            yield properties[property_index - 1]


def _parse_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and payload of each ISOBMFF box in `content`."""
    offset = 0
    while offset + _BOX_HEADER_BYTES <= len(content):
        size, box_type = struct.unpack_from(">I4s", content, offset)
        if size < _BOX_HEADER_BYTES:
            return
        yield box_type, content[offset + _BOX_HEADER_BYTES : offset + size]
        offset += size


def _parse_associations(ipma: bytes) -> Iterator[tuple[int, int]]:
    """Yield each (item id, 1-based property index) pair in the payload of an `ipma` box."""
    version, flags = ipma[0], ipma[3]
    id_bytes = 4 if version else 2
    index_bytes = 2 if flags & 1 else 1
    essential_bit = 2 ** (8 * index_bytes - 1)  # the top bit is a flag, not part of the index
    offset = _VERSION_AND_FLAGS_BYTES + 4  # skip the entry count
    while offset < len(ipma):
        item_id = int.from_bytes(ipma[offset : offset + id_bytes])
        association_count = ipma[offset + id_bytes]
        offset += id_bytes + 1
        for _ in range(association_count):
            yield item_id, int.from_bytes(ipma[offset : offset + index_bytes]) % essential_bit
            offset += index_bytes
