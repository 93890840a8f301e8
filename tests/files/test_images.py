import pytest
from PIL import ExifTags, Image

from fairdraw.errors import UserError
from fairdraw.files.datasets import read_dataset


def put(folder, *names, mode="RGB", size=(8, 8), colour="red"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, size, colour).save(folder / name)


def test_subfolders_are_classes_in_natural_order(tmp_path):
    for name, level in {"c10/1.png": 4, "c2/10.PNG": 2, "c2/9.png": 1, "c2/z/1.png": 3}.items():
        put(tmp_path, name, mode="L", colour=level)
    data = read_dataset(tmp_path)
    assert data.examples[:, 0, 0, 0].tolist() == [1, 2, 3, 4]
    assert (data.labels.tolist(), data.class_names) == ([0, 0, 0, 1], ("c2", "c10"))
    assert read_dataset(tmp_path, use_classes=False).labels is None


@pytest.mark.parametrize(
    ("names", "count", "classes"),
    [
        ("set/a/1 set/b/1", 2, "ab"),
        ("Train/a/1 Train/b/1 test/a/1 val/b/1 cover", 2, "ab"),
        ("train/1 train/2 test/1", 2, ""),
        ("train/1 bus/1", 2, ("bus", "train")),
        ("a/1 b/1 preview", 2, "ab"),
        ("a/1 b/1 1 2 3", 5, ""),
        ("a/1 2", 2, ""),
    ],
)
def test_wrappers_and_loose_images_follow_the_stated_rule(tmp_path, names, count, classes):
    put(tmp_path, *(f"{name}.png" for name in names.split()))
    data = read_dataset(tmp_path)
    assert (len(data.examples), data.class_names) == (count, tuple(classes))


def test_clutter_is_passed_over_and_unreadable_images_are_named(tmp_path, caplog):
    put(tmp_path, "a/1.png", "b/1.png", ".hidden/1.png", "a/._1.png", "__MACOSX/a/1.png")
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "a/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:900])
    for name in ("Thumbs.db", "notes.txt", "b/phone.HEIC", "b/empty.png"):
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    data = read_dataset(tmp_path)
    assert (data.examples.shape, data.labels.tolist()) == ((2, 3, 8, 8), [0, 1])
    assert all(name in caplog.text for name in ("cut.jpg", "phone.HEIC", "empty.png"))
    assert "notes" not in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.png", "No image .* a.png"), ("a.heic", "Convert them"), ("a.txt", "holds no images")],
)
def test_a_folder_without_a_readable_image_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("words")
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.png", "RGB", (90, 90, 90), [90]),
        ("a.png", "RGBA", (255, 0, 0, 128), [255, 127, 127]),
        ("a.png", "LA", (0, 0), [255]),
        ("a.png", "I;16", 257 * 100, [100]),
        ("a.pgm", "I;16", 257 * 100, [100]),
        ("a.png", "1", 1, [255]),
        ("a.gif", "P", (0, 0, 255), [0, 0, 255]),
        ("a.tif", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("a.tif", "F", 0.2, [51]),
    ],
)
def test_each_mode_gives_its_colour_on_white(tmp_path, name, mode, colour, expected):
    put(tmp_path, name, mode=mode, colour=colour)
    assert read_dataset(tmp_path).examples[0, :, 0, 0].tolist() == expected


def test_one_colour_image_makes_all_rgb(tmp_path):
    put(tmp_path, "1.png", mode="L", colour=7)
    put(tmp_path, "2.png")
    assert read_dataset(tmp_path).examples[:, :, 0, 0].tolist() == [[7, 7, 7], [255, 0, 0]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_photo_with_an_orientation_tag_is_upright(tmp_path, suffix):
    photo = Image.new("RGB", (512, 256))
    photo.paste("white", (0, 0, 256, 256))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.save(tmp_path / f"photo.{suffix}", exif=exif)
    image = read_dataset(tmp_path).examples[0]
    assert image.shape == (1, 64, 32)
    assert image[0, :28].min() > 240
    assert image[0, 36:].max() < 15


def test_odd_sizes_stay_and_an_outlier_is_resized_with_a_notice(tmp_path, caplog):
    caplog.set_level("INFO")
    put(tmp_path, "1.png", "2.png", size=(27, 13))
    put(tmp_path, "3.png", size=(300, 500))
    assert read_dataset(tmp_path).examples.shape == (3, 3, 13, 27)
    assert "Resized 1 image(s) to 13x27" in caplog.text


def test_resizing_crops_the_centre_and_does_not_squash(tmp_path):
    strip = Image.new("L", (60, 10))
    strip.paste(255, (20, 0, 40, 10))
    strip.save(tmp_path / "strip.png")
    assert read_dataset(tmp_path, size=(5, 5)).examples.min() == 255
