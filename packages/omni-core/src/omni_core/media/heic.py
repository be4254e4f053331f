"""Reads a phone's HEIC photo: tiles of HEVC, which FFmpeg decodes, in a HEIF file."""

import struct
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from omni_core.media.heif_items import HeifItem, read_items
from omni_core.media.video_frames import to_rgb

HEAD_BYTES = 256
"""How much of a file `is_heic` needs."""

_BRANDS = (b"heic", b"heix", b"heim", b"heis")
_ALPHA_TYPES = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_MAX_PIXELS = 2**28
_MAX_TILES = 4096
_MAX_UNSEEN_SHARE = 4
_SMALL_AREA = 2048**2
_CODING_MARGIN = 128  # A codec rounds a tile's sides up to its blocks.
_FULL_RANGE, _LIMITED_RANGE = 2, 1  # FFmpeg's numbers.
_UNSPECIFIED = 2  # In ITU-T H.273.

Size = tuple[int, int]


class _Layout(NamedTuple):
    """A _Layout says how tiles, row by row, make up an image before it is cropped or turned."""

    size: Size
    columns: int
    tile_size: Size
    tiles: list[HeifItem]


def is_heic(head: bytes) -> bool:
    """Says whether a file that starts with these bytes is HEIC."""
    brands = head[8 : min(int.from_bytes(head[:4]), HEAD_BYTES)]
    return head[4:8] == b"ftyp" and any(brand in brands for brand in _BRANDS)


class HeicImage(ImageFile.ImageFile):
    """A HeicImage is a file's main image, upright. Like Pillow's own, it is decoded when used.

    It has no EXIF data, whose orientation only repeats what the file's index says.
    """

    format = "HEIC"

    def _open(self) -> None:
        assert self.fp is not None
        content = self.fp.read()
        self._file_bytes = len(content)
        primary_id, self._items = read_items(content)
        self._primary = self._items[primary_id]
        alphas = (
            item
            for item in self._items.values()
            if primary_id in item.references[b"auxl"]
            and item.property(b"auxC")[4:].startswith(_ALPHA_TYPES)
        )
        self._alpha = next(alphas, None)
        self._mode = "RGB" if self._alpha is None else "RGBA"
        layout = self._layout_of(self._primary)
        self._size = _shown_size(layout.size, self._primary)
        if self.width * self.height > _MAX_PIXELS:
            raise Image.DecompressionBombError
        colors = [self._primary, layout.tiles[0]]
        if profile := _color_property(colors, b"prof") or _color_property(colors, b"rICC"):
            self.info["icc_profile"] = profile
        self._is_decoded = False

    def load(self) -> Any:
        if not self._is_decoded:
            image = self._decoded(self._primary)
            if self._alpha is not None:
                alpha = self._decoded(self._alpha).convert("L").resize(image.size)
                mode = "RGBa" if self._primary.references[b"prem"] else "RGBA"
                image = Image.merge(mode, [*image.split(), alpha]).convert("RGBA")
            self.im = image.im
            self._is_decoded = True
        return Image.Image.load(self)

    def _layout_of(self, item: HeifItem) -> _Layout:
        if item.type != b"grid":
            return _Layout(_stated_size(item), 1, _stated_size(item), [item])
        grid = item.data(self._file_bytes)
        _, flags, last_row, last_column = grid[:4]
        width, height = struct.unpack_from(">II" if flags & 1 else ">HH", grid, 4)
        rows, columns = last_row + 1, last_column + 1
        tiles = [self._items[tile_id] for tile_id in item.references[b"dimg"]]
        if not len(tiles) == rows * columns <= _MAX_TILES:
            raise ValueError(f"its grid of {columns}x{rows} has {len(tiles)} tiles")
        tile_width, tile_height = _stated_size(tiles[0])
        if columns * tile_width < width or rows * tile_height < height:
            raise ValueError("its tiles do not cover it")
        return _Layout((width, height), columns, (tile_width, tile_height), tiles)

    def _decoded(self, item: HeifItem) -> Image.Image:
        layout = self._layout_of(item)
        tile_width, tile_height = layout.tile_size
        # Callers limit the size that is shown, so that must bound the work too.
        most = max(_MAX_UNSEEN_SHARE * self.width * self.height, _SMALL_AREA)
        if len(layout.tiles) * tile_width * tile_height > most:
            raise ValueError("it holds far more pixels than it shows")
        image = Image.new("RGB", layout.size)
        for index, tile in enumerate(layout.tiles):
            row, column = divmod(index, layout.columns)
            frame = _decode_tile(tile, tile.data(self._file_bytes), layout.tile_size)
            _set_colors(frame, _color_property([item, tile], b"nclx"))
            if item is self._alpha:
                frame.color_range = _FULL_RANGE
            if item is self._alpha or "icc_profile" in self.info:  # These need the values as is.
                frame.color_primaries = frame.color_trc = _UNSPECIFIED
            pixels = to_rgb(frame, sample_aspect_ratio=1)[:tile_height, :tile_width]
            image.paste(Image.fromarray(pixels), (column * tile_width, row * tile_height))
        return _as_shown(image, item)


def _decode_tile(tile: HeifItem, data: bytes, size: Size) -> Any:
    import av

    if tile.type != b"hvc1":
        raise ValueError(f"it has an image of the type {tile.type.decode('latin-1')!r}")
    width, height = size
    decoder = av.CodecContext.create("hevc", "r")
    decoder.extradata = tile.property(b"hvcC")
    decoder.thread_count = 1  # Starting threads takes longer than decoding a tile.
    most_pixels = (width + _CODING_MARGIN) * (height + _CODING_MARGIN)
    decoder.options = {"max_pixels": str(most_pixels), "err_detect": "explode"}
    try:
        frames = decoder.decode(av.Packet(data)) or decoder.decode(None)
    except av.FFmpegError as error:
        raise ValueError("its pixels are damaged") from error
    if not frames or frames[0].width < width or frames[0].height < height:
        raise ValueError("its pixels are damaged")
    return frames[0]


def _color_property(items: list[HeifItem], kind: bytes) -> bytes:
    """Returns the first of these items' colour properties of a kind, or no bytes."""
    for item in items:
        for type, content in item.properties:
            if type == b"colr" and content.startswith(kind):
                return content.removeprefix(kind)
    return b""


def _set_colors(frame: Any, nclx: bytes) -> None:
    """Gives a frame the colour space that the index states, which overrides the codec's."""
    if nclx:
        primaries, transfer, matrix, flags = struct.unpack_from(">HHHB", nclx)
        frame.color_primaries, frame.color_trc, frame.colorspace = primaries, transfer, matrix
        frame.color_range = _FULL_RANGE if flags & 0x80 else _LIMITED_RANGE


def _stated_size(item: HeifItem) -> Size:
    width, height = struct.unpack_from(">II", item.property(b"ispe"), 4)
    return width, height


def _shown_size(size: Size, item: HeifItem) -> Size:
    for type, content in item.properties:
        if type == b"clap":
            left, top, right, bottom = _crop_box(size, content)
            size = right - left, bottom - top
        elif type == b"irot" and int.from_bytes(content) % 2:
            size = size[1], size[0]
    return size


def _as_shown(image: Image.Image, item: HeifItem) -> Image.Image:
    """Crops, turns and mirrors it, in the order that the file gives."""
    for type, content in item.properties:
        if type == b"clap":
            image = image.crop(_crop_box(image.size, content))
        elif type == b"irot":
            image = image.rotate(90 * (int.from_bytes(content) % 4), expand=True)
        elif type == b"imir" and int.from_bytes(content) % 2:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        elif type == b"imir":
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image


def _crop_box(size: Size, clean_aperture: bytes) -> tuple[int, int, int, int]:
    """A clean aperture is four fractions: a size, and its centre's offset from the image's."""
    fractions = struct.iter_unpack(">iI", clean_aperture)
    width, height, across, down = (top / max(bottom, 1) for top, bottom in fractions)
    left = int((size[0] - width) / 2 + across)
    top = int((size[1] - height) / 2 + down)
    right, bottom = left + round(width), top + round(height)
    if not (0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]):
        raise ValueError("it is cropped to an area outside itself")
    return left, top, right, bottom
