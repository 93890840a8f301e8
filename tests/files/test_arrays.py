import gzip
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdraw.errors import UserError
from fairdraw.files import scratch
from fairdraw.files.datasets import read_dataset

GREY = np.random.default_rng(0).integers(0, 256, (6, 5, 7), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 3, 5, 7), np.uint8)
LABELS = np.array([10, 2, 2, 10, 2, 2], np.uint8)


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "CHUNK_VALUES", 100)
        yield


def idx(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def test_every_container_and_layout_has_the_same_fingerprint(tmp_path):
    last = np.ascontiguousarray(COLOUR.transpose(0, 2, 3, 1))
    np.save(tmp_path / "first.npy", COLOUR)
    np.save(tmp_path / "last.npy", np.asfortranarray(last))
    np.savez_compressed(tmp_path / "packed.npz", np.asfortranarray(COLOUR))
    (tmp_path / "x-idx4-ubyte").write_bytes(idx(last))
    for path in tmp_path.iterdir():
        data = read_dataset(path)
        assert np.array_equal(data.examples, COLOUR)
        assert isinstance(data.examples, np.memmap)
        assert data.fingerprint() == read_dataset(COLOUR).fingerprint()


@given(st.integers(0, COLOUR.size - 1))
def test_any_changed_pixel_changes_the_fingerprint(position):
    changed = COLOUR.copy()
    changed.flat[position] ^= 1
    assert read_dataset(changed).fingerprint() != read_dataset(COLOUR).fingerprint()


def test_a_folder_as_mnist_ships_gives_its_training_set(tmp_path):
    for part, count in (("train", 6), ("t10k", 2)):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(GREY[:count])))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(LABELS[:count]))
    data, unlabelled = read_dataset(tmp_path), read_dataset(tmp_path, use_classes=False)
    assert np.array_equal(data.examples[:, 0], GREY)
    assert (data.labels.tolist(), data.class_names) == ([1, 0, 0, 1, 0, 0], ("2", "10"))
    assert unlabelled.labels is None
    assert unlabelled.fingerprint() != data.fingerprint()


def test_big_endian_values_arrive_in_native_order(tmp_path):
    (tmp_path / "x.idx").write_bytes(idx(np.array([1.5, -2], ">f4"), 0x0D))
    examples = read_dataset(tmp_path / "x.idx").examples
    assert (examples.tolist(), examples.dtype) == ([[1.5], [-2]], np.float32)


@pytest.mark.parametrize(
    ("members", "labels"),
    [
        ({"x_test": COLOUR, "y_test": LABELS * 0, "x_train": GREY, "y_train": LABELS}, None),
        ({"images": GREY, "labels": LABELS[:, None].astype(float)}, None),
        ({"arr_0": GREY, "arr_1": LABELS.astype(str)}, None),
        ({"faces": GREY, "who": np.eye(2)[LABELS // 10]}, "who"),
    ],
)
def test_the_keys_of_an_npz_are_chosen_by_name(tmp_path, members, labels):
    np.savez(tmp_path / "set.npz", **members)
    data = read_dataset(tmp_path / "set.npz", labels=labels)
    assert np.array_equal(data.examples[:, 0], GREY)
    assert data.labels.tolist() == [1, 0, 0, 1, 0, 0]


def test_labels_may_come_from_a_file_with_one_for_each_example(tmp_path):
    np.save(path := tmp_path / "y.npy", LABELS)
    assert read_dataset(GREY, labels=str(path)).class_names == ("2", "10")
    with pytest.raises(UserError, match=r"5 examples, but the labels have the shape \(6,\)"):
        read_dataset(GREY[:5], labels=str(path))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ((3, 200), np.uint8, (0, 255)),
        ((0, 1), np.uint8, (0, 1)),
        ((0, 1), bool, (0, 1)),
        ((0, 16), float, (0, 16)),
        ((9, 40000), np.uint16, (0, 65535)),
        ((0.2, 0.9), np.float16, (0, 1)),
        ((-0.5, 1.001), float, (-1, 1)),
        ((0.5, 250), float, (0, 255)),
        ((-1000, 3000), np.int16, (-1000, 3000)),
    ],
)
def test_the_pixel_range_follows_the_stated_rule(values, dtype, expected):
    assert read_dataset(np.array([[values]], dtype)).pixel_range == expected


def test_arrays_follow_the_channel_rule():
    rgba = np.broadcast_to(np.uint8([255, 0, 0, 128]), (2, 5, 5, 4))
    assert read_dataset(rgba).examples[0, :, 0, 0].tolist() == [255, 127, 127]
    assert read_dataset(np.stack([GREY] * 3, axis=-1)).examples.shape == (6, 1, 5, 7)


@given(st.integers(1, 40), st.integers(1, 40), st.floats(-1, -0.1))
def test_resizing_keeps_the_brightness_and_obeys_the_size(height, width, level):
    images = np.full((2, height, width), level)
    assert max(read_dataset(images, longest_side=16).examples.shape[2:]) == min(
        16, max(height, width)
    )
    data = read_dataset(images, size=(6, 9))
    black, white = data.pixel_range
    assert data.examples.shape == (2, 1, 6, 9)
    assert np.allclose((data.examples - black) / (white - black), (level + 1) / 2, atol=1e-5)


def test_a_value_that_is_not_finite_is_named_with_its_row():
    vectors = np.zeros((300, 2))
    vectors[217, 1] = np.nan
    with pytest.raises(UserError, match=r"Row 217 .* nan"):
        read_dataset(vectors)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros((0, 2)), {}, "neither vectors nor images"),
        (np.zeros((2, 5, 5, 5)), {}, "no axis of 1, 3 or 4 channels"),
        (np.array(["a"]), {}, "real numbers"),
        (np.array([{}]), {}, "pickled"),
        (GREY, {"size": (0, 8)}, "from 1 to 4096"),
        (GREY, {"columns": ["x"]}, "tables only"),
        (GREY, {"labels": "y"}, "not a file"),
    ],
)
def test_a_mistake_is_named(tmp_path, array, options, message):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "x.npy", **options)


def test_an_ambiguous_npz_lists_its_arrays(tmp_path):
    np.savez(tmp_path / "set.npz", GREY, COLOUR)
    with pytest.raises(UserError, match=r"arr_0 \(6, 5, 7\), arr_1"):
        read_dataset(tmp_path / "set.npz")


@given(st.floats(0, 0.999))
def test_a_truncated_file_is_refused(tmp_path_factory, share):
    folder = tmp_path_factory.mktemp("cut")
    np.save(folder / "x.npy", GREY)
    np.savez(folder / "x.npz", GREY)
    (folder / "x-ubyte.gz").write_bytes(gzip.compress(idx(GREY)))
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        with pytest.raises(UserError, match="Cannot read"):
            read_dataset(path)


@pytest.mark.parametrize("count", [7, 2**31])
def test_a_header_that_promises_too_much_is_refused(tmp_path, count):
    content = struct.pack(">4I", 0x803, count, 5, 7) + GREY.tobytes()
    (tmp_path / "x-ubyte.gz").write_bytes(gzip.compress(content))
    with pytest.raises(UserError, match="too short for the shape"):
        read_dataset(tmp_path / "x-ubyte.gz")


def test_data_too_large_for_the_disk_is_refused_first(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="FAIRDRAW_CACHE"):
        read_dataset(GREY, size=(64, 64))


def test_polars_is_not_imported_until_a_table_is_read():
    code = "import sys, fairdraw.files.datasets; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
