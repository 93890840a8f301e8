import csv
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fairdraw.errors import UserError
from fairdraw.files.atomic import atomic_path
from fairdraw.files.outputs import Samples, check_output, write_samples
from fairdraw.files.tensors import TensorFormat


@pytest.mark.parametrize("name", ["out.npy", "folder"])
def test_a_failed_write_keeps_the_old_output_and_leaves_nothing(tmp_path, name):
    def failing():
        yield Samples(np.zeros((2, 1, 4, 4)))
        raise OSError("No space left on device")

    def contents():
        return {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}

    write_samples(tmp_path / name, [Samples(np.ones((3, 1, 4, 4)))], 3)
    before = contents()
    with pytest.raises(OSError, match="No space"):
        write_samples(tmp_path / name, failing(), 4)
    assert contents() == before


def test_a_folders_old_samples_are_replaced_and_its_other_files_stay(tmp_path):
    check_output(tmp_path, 1, (1, 4, 4), force=False)
    (tmp_path / "holiday.png").touch()
    with pytest.raises(UserError, match="--force"):
        check_output(tmp_path, 1, (1, 4, 4), force=False)
    for count in (3, 1):
        write_samples(tmp_path, [Samples(np.ones((count, 1, 4, 4)), ["../a b"] * count)], count)
    assert {each.name for each in tmp_path.iterdir()} == {"holiday.png", "sample-00000-a-b.png"}
    assert Image.open(tmp_path / "sample-00000-a-b.png").mode == "L"


def test_names_in_a_table_stay_text_and_numbers_keep_every_digit(tmp_path):
    values = np.array([[1_700_000_000.123456, -1], [0.1, 2]])
    write_samples(tmp_path / "t.csv", [Samples(values, ["@x", "-1"])], 2, ["=1+1", "a,b"])
    header, *rows = csv.reader((tmp_path / "t.csv").read_text().splitlines())
    assert header == ["'=1+1", "a,b", "class"]
    assert [row[2] for row in rows] == ["'@x", "-1"]
    assert np.array([row[:2] for row in rows], float).tolist() == values.tolist()


def test_an_array_is_streamed(tmp_path):
    tracemalloc.start()
    write_samples(tmp_path / "a.npy", (Samples(np.full((10, 1000), i)) for i in range(500)), 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    written = np.load(tmp_path / "a.npy")
    assert written[::10, 0].tolist() == list(range(500))
    assert peak < written.nbytes / 20


@pytest.mark.parametrize(
    ("name", "count", "shape", "message"),
    [
        ("a.csv", 1, (3, 8, 8), "a .png grid"),
        ("folder", 1, (2,), "a .csv"),
        ("a.png", 1, (4, 8, 8), "4 channels"),
        ("a.png", 10**6, (3, 32, 32), "at most"),
    ],
)
def test_unsuitable_outputs_are_refused(tmp_path, name, count, shape, message):
    with pytest.raises(UserError, match=message):
        check_output(tmp_path / name, count, shape, force=False)


def test_stored_files_are_checked_for_kind_version_and_damage(tmp_path):
    path = tmp_path / "file"
    TensorFormat("run", 2).write(path, {"a": 1}, {"x/y": np.eye(2).T, "z": np.array(3.0)})
    description, arrays = TensorFormat("run", 2).read(path, "x/")
    assert (description, list(arrays)) == ({"a": 1}, ["x/y"])
    with pytest.raises(UserError, match="Upgrade"):
        TensorFormat("run", 1).read(path)
    with pytest.raises(UserError, match="not a fairdraw key"):
        TensorFormat("key", 2).read(path)
    with atomic_path(path) as staged:
        staged.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="damaged"):
        TensorFormat("run", 2).read(path)


def test_an_output_has_one_writer_who_clears_up_after_a_killed_one(tmp_path):
    import subprocess
    import sys

    from fairdraw.files.atomic import atomic_path, claimed

    out = tmp_path / "result.txt"
    code = (
        "import sys; from fairdraw.files.atomic import *; out = Path(sys.argv[1])\n"
        "with claimed(out), atomic_path(out): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, out], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match="Another process"), claimed(out):
            pass
        other.kill()
    with atomic_path(tmp_path / "neighbour.txt") as staged:
        assert len(list(tmp_path.iterdir())) == 2
        with claimed(out), claimed(out):
            assert list(tmp_path.iterdir()) == [staged.parent]
        staged.touch()


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx", "t.jsonl", "t.safetensors"])
def test_a_full_disk_names_the_output_and_keeps_the_old_one(tmp_path, name):
    import resource

    import polars as pl

    from fairdraw.files.table_writer import write_table
    from fairdraw.files.tensors import TensorFormat

    (out := tmp_path / name).write_text("old")
    values, limits = (
        np.random.default_rng(0).random(20_000),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"File too large.*{name}"):
            if name == "t.safetensors":
                TensorFormat("run", 1).write(out, {}, {"x": values})
            else:
                write_table(out, pl.DataFrame({"x": values}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
