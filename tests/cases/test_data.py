"""The bundled Fashion-MNIST sample and the IDX reader."""

import gzip
import struct
from pathlib import Path

import pytest
from gradlab._cases.fashion_mnist import BUNDLED, DataError, read

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def unzipped(name):
    return gzip.decompress((BUNDLED / f"{name}.gz").read_bytes())


@pytest.fixture
def folder(tmp_path):
    for name in (IMAGES, LABELS):
        (tmp_path / name).write_bytes(unzipped(name))
    return tmp_path


def test_sample_has_512_images_and_its_licence():
    pixels, labels = read()
    assert (len(pixels), len(labels), labels[0]) == (512 * 784, 512, 9)
    assert set(labels) == set(range(10))
    assert "Zalando SE" in (BUNDLED / "LICENSE").read_text()


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_sample_is_the_start_of_the_full_set():
    pixels, labels = read(DEBIAN)
    assert len(labels) == 60_000
    assert read() == (pixels[: 512 * 784], labels[:512])


def test_unzipped_files_are_read_under_either_name(folder):
    assert read(folder) == read()
    (folder / IMAGES).rename(folder / f"{IMAGES}.gz")
    assert read(folder) == read()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda data: data[:-1], "truncated: its header promises 401,408 bytes"),
        (IMAGES, lambda data: data[:10], "ends inside its header"),
        (LABELS, lambda data: b"", "ends inside its header"),
        (IMAGES, lambda data: gzip.compress(data)[:5000], "truncated or damaged"),
        (IMAGES, lambda data: data + b"x", "damaged"),
        (IMAGES, lambda data: b"<html>404</html>", "not an IDX file of images"),
        (IMAGES, lambda data: data[:8] + struct.pack(">II", 14, 56) + data[16:], "14x56"),
        (LABELS, lambda data: data[:4] + struct.pack(">I", 2) + data[8:10], "but 2 labels"),
        (LABELS, lambda data: data[:4] + bytes(4), "no items"),
    ],
)
def test_damaged_files_are_explained(folder, name, damage, message):
    (folder / name).write_bytes(damage(unzipped(name)))
    with pytest.raises(DataError, match=message):
        read(folder)


def test_missing_file_is_named(folder):
    (folder / LABELS).unlink()
    with pytest.raises(DataError, match=LABELS):
        read(folder)


def test_the_test_set_is_read_from_its_own_files(folder):
    for name in (IMAGES, LABELS):
        (folder / name).rename(folder / name.replace("train", "t10k"))
    assert read(folder, "t10k") == read()
