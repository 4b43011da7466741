"""Loading image files from class directories and parquet files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys
from dataset_helpers import IMAGES, LABELS, UINT8_IMAGES, load_images_and_labels, save_image
from PIL import Image

import caabench
from caabench import InputError
from caabench.data.loading import load_data


def test_npz_parquet_and_png_files_hold_the_same_images(monkeypatch):
    order = LABELS.argsort(stable=True).numpy()
    images, labels = UINT8_IMAGES[order], LABELS.numpy()[order]
    np.savez_compressed("set.npz", images=images, labels=labels)
    rows = []
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        save_image(path := Path(f"set/{label}/{index:02}.png"), Image.fromarray(pixels))
        rows.append({"bytes": path.read_bytes(), "path": path.name})
    pq.write_table(pa.table({"img": rows, "label": labels}), "set.parquet", row_group_size=7)
    for source in ("set.npz", "set.parquet", "set"):
        loaded, loaded_labels = load_images_and_labels(source)
        assert torch.equal(loaded, IMAGES[order])
        assert loaded_labels == labels.tolist()
        assert torch.equal(load_data(source).load(shuffled := np.array([29, 3, 15, 3])), loaded[shuffled])
    monkeypatch.setattr("caabench.data.parquet.MAX_ROW_GROUP_BYTES", 100)
    with pytest.raises(InputError, match="row_group_size"):
        load_data("set.parquet")


def test_image_modes_and_exif_orientation_decode_to_same_rgb():
    upright = np.zeros((4, 4, 3), np.uint8)
    upright[0] = 255
    image, exif = Image.fromarray(upright), Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90° clockwise
    save_image("set/0/a.PNG", image.convert("L"))
    save_image("set/0/b.png", image.convert("RGBA"))
    save_image("set/0/c.gif", image.convert("P"))
    save_image("set/0/d.tiff", image.convert("CMYK"))
    save_image("set/0/e.png", image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    save_image("set/0/f.png", Image.fromarray(upright[..., 0].astype(np.uint16) * 257))
    Path("set/0/g.pgm").write_bytes(b"P5 4 4 1023\n" + ((upright[..., 0] > 0) * 1023).astype(">u2").tobytes())
    Path("set/0/again").symlink_to(Path("set/0").absolute())
    Path("set/0/up").symlink_to(Path.cwd())
    for ignored_file in ("set/.DS_Store", "set/0/._a.png", "set/0/Thumbs.db"):
        Path(ignored_file).write_text("not an image")
    expected = torch.from_numpy(upright).permute(2, 0, 1) / 255
    assert torch.equal(load_images_and_labels("set")[0], expected.expand(7, -1, -1, -1))


def test_decode_error_names_the_file():
    save_image("set/0/good.png", Image.fromarray(UINT8_IMAGES[0]))
    Path("set/0/truncated.JPEG").write_bytes(b"\xff\xd8")
    with pytest.raises(InputError, match=r"truncated\.JPEG"):
        load_images_and_labels("set")


def test_wordnet_ids_map_to_labels_and_missing_classes_are_rejected():
    for name in ("n01443537", "n15075141"):  # goldfish and toilet tissue
        save_image(f"net/{name}/a.png", Image.fromarray(UINT8_IMAGES[0]))
    assert load_images_and_labels("net", 1000)[1] == [1, 999]
    for name in ("ant", "bee"):
        save_image(f"words/{name}/a.png", Image.fromarray(UINT8_IMAGES[0]))
    assert load_images_and_labels("words", 2)[1] == [0, 1]
    with pytest.raises(InputError, match="2 class directories, but the model has 3"):
        load_images_and_labels("words", 3)


def test_a_few_wordnet_classes_are_not_recorded_as_imagenet():
    for name in ("n01440764", "n02102040"):
        save_image(f"nette/{name}/a.png", Image.fromarray(UINT8_IMAGES[0]).resize((64, 64)))
    assert load_data("nette").benchmark == "imagenet"  # and not Tiny ImageNet, which lacks these classes
    report = caabench.evaluate(toys.small_cnn(2), "nette", image_size=8, suite="hue", attack="fixed")
    assert report.manifest.data.benchmark is None
