import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from robustbench_lm.data import folder as folders
from robustbench_lm.data.files import files
from robustbench_lm.data.images import read_image
from robustbench_lm.errors import InputError


def test_mixed_images_and_litter(tmp_path):
    for name in ("a/deeper", "b", "empty", ".ipynb_checkpoints", "__MACOSX/a"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("L", (20, 10), 51).save(tmp_path / "a/1.PNG")
    Image.new("RGBA", (10, 30), (255, 0, 102, 128)).save(tmp_path / "a/2.png")
    Image.fromarray(np.full((12, 12), 204 * 257, np.uint16)).save(tmp_path / "a/deeper/3.png")
    Image.new("RGB", (10, 10), (0, 255, 0)).quantize().save(tmp_path / "b/1.gif")
    Image.new("CMYK", (40, 40), (0, 0, 0, 0)).save(tmp_path / "b/2.JPEG")
    for name in (".DS_Store", "a/._1.PNG", "a/Thumbs.db", "b/notes.txt", "__MACOSX/a/1.png"):
        (tmp_path / name).write_text("litter")
    found = folders.read_folder(tmp_path, "whole", folders.ImageFormat())
    assert (found.names, found.y.tolist(), found.x.shape) == (("a", "b"), [0, 0, 0, 1, 1], (5, 3, 10, 10))
    expected = [[51] * 3, [255, 0, 102], [204] * 3, [0, 255, 0], [255] * 3]
    assert found.x.read()[:, :, 5, 5].tolist() == expected
    assert "4 of 5 images" in found.notes[0] and "1 .txt" in found.notes[1]


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert read_image(tmp_path / "a.png", (1, 3, 2)).tolist() == [[[4, 1], [5, 2], [6, 3]]]


def test_train_and_test_folders_are_matched_by_name(tmp_path, colours):
    colours("set/Train")
    colours("set/val", 2, ["Red"])
    data = files(path=str(tmp_path / "set"))
    assert (data.classes, len(data.train), data.test.y.tolist()) == (("blue", "green", "red"), 15, [2, 2])
    colours("set/test", 1, ["pink"])
    with pytest.raises(InputError, match=r"pink.0\.png: the test class 'pink' has no training examples"):
        files(path=str(tmp_path / "set"))


def test_a_folder_is_read_only_when_asked_and_known_by_its_content(colours, monkeypatch):
    folder, read = colours(), []
    monkeypatch.setattr(folders, "read_image", lambda *given: read.append(given) or read_image(*given))
    data = files(path=str(folder))
    before = (data.train.fingerprint, data.test.fingerprint)
    subset = data.train.take(torch.tensor([9, 4, 0])).to(torch.device("cpu"))
    assert read == []
    assert subset.inputs(slice(2)).mean((2, 3)).argmax(1).tolist() == [0, 1]  # red, then green
    assert len(read) == 2
    moved = files(path=str(folder.rename(folder.with_name("moved"))))
    assert (moved.train.fingerprint, moved.test.fingerprint) == before
    Image.new("RGB", (8, 8)).save(folder.with_name("moved") / "red/0.png")
    edited = files(path=str(folder.with_name("moved")))
    assert (edited.train.fingerprint, edited.test.fingerprint) != before


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "text.png"])
def test_a_corrupt_image_is_named_before_any_work(colours, name):
    path = colours() / "red" / name
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(b"text" if name == "text.png" else path.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"cannot read the image .*{name}"):
        files(path=str(path.parents[1]))


@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(colours, side):
    path = colours() / "red/0.png"
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"0\.png has more pixels than the limit of 80,000,000"):
        files(path=str(path.parents[1]))


def test_a_checkpoint_knows_its_classes_size_and_training_images(colours, train, assess):
    trained, checkpoint = train({"path": str(colours(count=10))}, regimes={"label_noise": []})
    assert assess(checkpoint, "colours").manifest.datasets["colours"].examples == 6
    other = colours("other", 3, ["RED"])
    Image.new("RGB", (50, 30), (180, 30, 30)).save(other / "RED/large.jpg")
    assert assess(checkpoint, other).examples[["label", "prediction"]].to_numpy().tolist() == [[2, 2]] * 4
    assert trained.manifest.datasets["colours"].classes == ["blue", "green", "red"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "avif"])
def test_turned_images_are_measured_upright(tmp_path, suffix):
    exif, pixels = Image.Exif(), np.zeros((32, 64, 3), np.uint8)
    exif[0x0112], pixels[:, :8] = 6, 255
    (tmp_path / "a").mkdir()
    Image.fromarray(pixels).save(tmp_path / "a" / f"0.{suffix}", exif=exif)
    (image,) = folders.read_folder(tmp_path, "whole", folders.ImageFormat()).x.read()
    assert image.shape == (3, 64, 32) and image[:, :6].min() > 200 and image[:, 10:].max() < 50
