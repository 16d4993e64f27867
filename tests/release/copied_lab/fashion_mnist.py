"""Reads Fashion-MNIST's IDX files, gzipped or not. Needs no torch, so bad files are found early."""

import gzip
import math
import struct
import zlib
from pathlib import Path

BUNDLED = Path(__file__).with_name("data")  # the first 512 training images
SIDE = 28
CLASSES = (
    "t-shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle boot",
)  # fmt: skip


class DataError(ValueError):
    """The folder does not hold usable images and labels."""


def read(folder: Path = BUNDLED, part: str = "train") -> tuple[bytes, bytes]:
    """One byte for each pixel, and one for each label. The test set's `part` is "t10k"."""
    pixels = _read_idx(folder, f"{part}-images-idx3-ubyte", (SIDE, SIDE))
    labels = _read_idx(folder, f"{part}-labels-idx1-ubyte", ())
    if (images := len(pixels) // SIDE**2) != len(labels):
        raise DataError(f"{folder} holds {images} {part} images but {len(labels)} labels")
    return pixels, labels


def _read_idx(folder: Path, name: str, item_shape: tuple[int, ...]) -> bytes:
    path, content = _read_file(folder, name)
    rank = 1 + len(item_shape)
    start = 4 + 4 * rank
    if not bytes([0, 0, 8, rank]).startswith(content[:4]):
        raise DataError(f"{path} is not an IDX file of {'images' if item_shape else 'labels'}")
    if len(content) < start:
        raise DataError(f"{path} is truncated: it ends inside its header")
    count, *shape = struct.unpack_from(f">{rank}I", content, 4)
    if tuple(shape) != item_shape:
        raise DataError(f"{path} holds {shape[0]}x{shape[1]} images, not {SIDE}x{SIDE}")
    promised, found = count * math.prod(shape), len(content) - start
    if found != promised:
        raise DataError(
            f"{path} is {'truncated' if found < promised else 'damaged'}:"
            f" its header promises {promised:,} bytes, and {found:,} follow"
        )
    if count == 0:
        raise DataError(f"{path} holds no items")
    return content[start:]


def _read_file(folder: Path, name: str) -> tuple[Path, bytes]:
    path = folder / name
    try:
        if not path.is_file():
            path = folder / f"{name}.gz"
        content = path.read_bytes()
        # Judge by content: browsers often unzip a download and keep its name.
        return path, gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(f"{folder} is not a folder that holds {name} or {name}.gz") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged: {error}") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
