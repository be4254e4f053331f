"""Reads the index of a HEIF file (ISO/IEC 23008-12): its items, their properties and their data.

FFmpeg reads it too, but PyAV does not pass on how a photo's tiles fit together, or its rotation.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

_MAX_ENTRIES = 100_000
"""The most boxes in a list, and the most pieces of data in a file. A photo has a few hundred."""
_IN_FILE, _IN_INDEX = 0, 1  # The places where an item's data may be.


@dataclass
class HeifItem:
    """A HeifItem is one thing in a HEIF file, such as a tile, a grid of tiles or EXIF data."""

    type: bytes = b""
    properties: list[tuple[bytes, bytes]] = field(default_factory=list, repr=False)
    """The type and the content of each, in the order in which they apply."""
    references: defaultdict[bytes, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By the type of reference, the ids of the items that it refers to."""
    pieces: list[memoryview] = field(default_factory=list)
    stated_length: int = 0

    def property(self, type: bytes) -> bytes:
        """Returns the content of its first property of a type, or no bytes."""
        return next((content for name, content in self.properties if name == type), b"")

    def data(self, most: int) -> bytes:
        """Returns its data, which may have `most` bytes."""
        if not 0 < self.stated_length == sum(map(len, self.pieces)) <= most:
            raise ValueError("the file is truncated or damaged")
        return b"".join(self.pieces)


class _Reader:
    """Reads a box's fields in order."""

    def __init__(self, content: memoryview) -> None:
        self.rest = content

    def take(self, length: int) -> memoryview:
        if not 0 <= length <= len(self.rest):
            raise ValueError("the file is truncated or damaged")
        taken, self.rest = self.rest[:length], self.rest[length:]
        return taken

    def number(self, length: int) -> int:
        return int.from_bytes(self.take(length))

    def version_and_flags(self) -> tuple[int, int]:
        return self.number(1), self.number(3)

    def boxes(self) -> Iterator[tuple[bytes, "_Reader"]]:
        """Yields the type and the content of each box that is left."""
        for _ in range(_MAX_ENTRIES):
            if not self.rest:
                return
            size, type = self.number(4), bytes(self.take(4))
            if size == 0:  # It runs to the end.
                length = len(self.rest)
            elif size == 1:  # A longer field has the size.
                length = self.number(8) - 16
            else:
                length = size - 8
            yield type, _Reader(self.take(length))
        raise ValueError("the file has too many boxes")


def read_items(content: bytes) -> tuple[int, dict[int, HeifItem]]:
    """Returns the id of the item that a viewer shows, and all the items by id.

    Raises:
        ValueError: The index is damaged.
    """
    file = memoryview(content)
    items: defaultdict[int, HeifItem] = defaultdict(HeifItem)
    try:
        index = next(box for type, box in _Reader(file).boxes() if type == b"meta")
        index.version_and_flags()
        boxes = dict(index.boxes())
        version, _ = boxes[b"pitm"].version_and_flags()
        primary = boxes[b"pitm"].number(4 if version else 2)
        _read_types(boxes[b"iinf"], items)
        _read_properties(boxes[b"iprp"], items)
        in_index = boxes[b"idat"].rest if b"idat" in boxes else file[:0]
        _read_locations(boxes[b"iloc"], items, {_IN_FILE: file, _IN_INDEX: in_index})
        if b"iref" in boxes:
            _read_references(boxes[b"iref"], items)
    except (StopIteration, LookupError):
        raise ValueError("the file's index is incomplete") from None
    return primary, items


def _read_types(box: _Reader, items: dict[int, HeifItem]) -> None:
    version, _ = box.version_and_flags()
    box.take(4 if version else 2)  # The number of entries.
    for _, entry in box.boxes():
        version, _ = entry.version_and_flags()
        item = items[entry.number(4 if version > 2 else 2)]
        entry.take(2)  # Which protection it has.
        item.type = bytes(entry.take(4))


def _read_properties(box: _Reader, items: dict[int, HeifItem]) -> None:
    properties: list[tuple[bytes, bytes]] = []
    for type, child in box.boxes():
        if type == b"ipco":
            properties = [(name, bytes(content.rest)) for name, content in child.boxes()]
        elif type == b"ipma":
            version, flags = child.version_and_flags()
            width = 2 if flags & 1 else 1
            for _ in range(min(child.number(4), _MAX_ENTRIES)):
                item = items[child.number(4 if version else 2)]
                for _ in range(child.number(1)):
                    # They count from 1. The top bit marks a property that a reader must know.
                    if place := child.number(width) % 2 ** (8 * width - 1):
                        item.properties.append(properties[place - 1])


def _read_locations(
    box: _Reader, items: dict[int, HeifItem], stores: dict[int, memoryview]
) -> None:
    version, _ = box.version_and_flags()
    offset_width, length_width = divmod(box.number(1), 16)
    base_width, index_width = divmod(box.number(1), 16)
    id_width = 4 if version > 1 else 2
    entries = 0
    for _ in range(box.number(id_width)):
        item = items[box.number(id_width)]
        method = box.number(2) % 16 if version else _IN_FILE
        store = stores.get(method, memoryview(b""))
        box.take(2)  # It could name another file, which is never opened.
        base = box.number(base_width)
        count = box.number(2)
        entries += 1 + count
        if entries > _MAX_ENTRIES:
            raise ValueError("the file has too many pieces")
        for _ in range(count):
            box.take(index_width if version else 0)
            start = base + box.number(offset_width)
            length = box.number(length_width) or len(store) - start
            item.pieces.append(store[start : start + length])
            item.stated_length += length


def _read_references(box: _Reader, items: dict[int, HeifItem]) -> None:
    version, _ = box.version_and_flags()
    id_width = 4 if version else 2
    for type, entry in box.boxes():
        item = items[entry.number(id_width)]
        item.references[type] += [entry.number(id_width) for _ in range(entry.number(2))]
