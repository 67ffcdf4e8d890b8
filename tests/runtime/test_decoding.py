"""Image decoding and preprocessing: formats, orientation, transparency and bit depth."""

import io
import struct
import zlib
from dataclasses import replace
from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from steadfit.core.params import Params
from steadfit.models.selection import select_backbone
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images import decoding
from steadfit.runtime.images.bit_depth import IntensityWindow
from steadfit.runtime.images.preprocessing import Preprocessing
from tests.support.builders import make_band_image, save_image, write_class_directories

QUADRANT_COLORS = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 250]]], np.uint8)
PIXELS = QUADRANT_COLORS.repeat(32, 0).repeat(48, 1)
PREPROCESSING = Preprocessing(64, 96, 3)
# The array that a camera stores for the upright PIXELS, for each EXIF orientation.
PIXELS_BY_ORIENTATION = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def compute_mean_error(actual, expected=PIXELS):
    return np.abs(actual.astype(int) - expected).mean()


def list_file_backed_inputs(path):
    """Return the image at `path` as each input type that still gives access to the file's bytes."""
    content = path.read_bytes()
    loaded_image = Image.open(path)
    loaded_image.load()
    lazy_images = Image.open(path), Image.open(io.BytesIO(content))
    return [content, bytearray(content), io.BytesIO(content), *lazy_images, loaded_image]


def write_high_bit_depth_dataset(directory, write_image, convert_pixels):
    """Write 12 images in 2 classes. `convert_pixels` takes uint8 pixels and the image's index."""
    for index in range(12):
        path = directory / f"{index % 2}/{index}.img"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_image(path, convert_pixels(make_band_image(index % 2, index, channels=3), index))
    return directory


def write_png(path, values):
    path.write_bytes(imagecodecs.png_encode(values))


def write_tiff(path, values, **options):
    path.write_bytes(imagecodecs.tiff_encode(values, **options))


def write_planar_tiff(path, values):
    write_tiff(path, np.moveaxis(values, 2, 0).copy(), planarconfig="separate", photometric="rgb")


def convert_to_12_bit_rgba(pixels, _):
    return np.dstack([16 * pixels.astype("u2"), np.full((16, 16), 65535, "u2")])


def add_avif_crop_box(content, clap_fields):
    """Insert a `clap` property into a single-item AVIF file, and update its sizes and offsets."""
    clap_box = struct.pack(">I4s4IiIiI", 40, b"clap", *clap_fields)
    content = bytearray(content)

    def read_uint32(offset):
        return struct.unpack_from(">I", content, offset)[0]

    meta, iloc, iprp, ipco, ipma = map(content.index, (b"meta", b"iloc", b"iprp", b"ipco", b"ipma"))
    property_count, offset = 0, ipco + 4
    while offset < ipma - 4:
        property_count += 1
        offset += read_uint32(offset)
    ipma_end = ipma - 4 + read_uint32(ipma - 4)
    increments = {meta - 4: 41, iloc + 18: 41, iprp - 4: 41, ipco - 4: 40, ipma - 4: 1}
    for offset, increment in increments.items():
        struct.pack_into(">I", content, offset, read_uint32(offset) + increment)
    content[ipma + 14] += 1
    association = bytes([0x80 | property_count + 1])  # the top bit marks the property as essential
    ipma_box = content[ipma - 4 : ipma_end] + association
    return content[: ipma - 4] + clap_box + ipma_box + content[ipma_end:]


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF"]
)
def test_every_format_decodes_regardless_of_extension(tmp_path, prepare, image_format):
    directory = write_class_directories(tmp_path / "source", channels=3)
    save_image(directory / "cat/a.JPG", PIXELS, format=image_format)
    save_image(directory / "cat/b.dat", PIXELS, format=image_format)
    dataset = prepare(directory, image_size=16)
    for image_id in ("cat/a.JPG", "cat/b.dat"):
        assert compute_mean_error(dataset.image_by_id[image_id][3::8, 3::8], QUADRANT_COLORS) < 6


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", PIXELS_BY_ORIENTATION)
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored_pixels = PIXELS_BY_ORIENTATION[orientation].copy()
    path = save_image(tmp_path / f"a.{suffix}", stored_pixels, exif=exif, quality=95)
    assert compute_mean_error(PREPROCESSING.load(str(path))) < 4


def test_large_jpeg_gives_the_same_pixels_for_every_input_type(tmp_path):
    path = save_image(tmp_path / "a.jpg", make_band_image(1, 0, 400, 3))
    rgb_image = Image.open(path).convert("RGB")
    for image in (*list_file_backed_inputs(path), rgb_image, np.asarray(rgb_image)):
        assert np.array_equal(PREPROCESSING.load(image), PREPROCESSING.load(path))


def test_jpeg_draft_applies_to_every_file_backed_input(tmp_path):
    path = save_image(tmp_path / "a.jpg", make_band_image(1, 0, 400, 3))
    preprocessing = replace(PREPROCESSING, jpeg_draft=True)
    draft = Image.open(path)
    draft.draft(None, (96, 96))
    expected = draft.resize((96, 64), Image.Resampling.BILINEAR)
    for image in (path, *list_file_backed_inputs(path)):
        assert np.array_equal(preprocessing.load(image), expected)


def test_12_bit_color_keeps_its_precision_or_is_rejected(tmp_path):
    write_png(path := tmp_path / "a.png", 16 * PIXELS.astype("u2"))
    window = IntensityWindow(0, 4095, 100, is_high_bit_depth=True)
    preprocessing = replace(PREPROCESSING, intensity_window=window)
    for image in list_file_backed_inputs(path):
        assert compute_mean_error(preprocessing.load(image)) < 1
    with pytest.raises(ValueError, match="nearly black"):
        preprocessing.load(Image.open(path).convert("RGB"))


def test_modified_pil_image_is_not_reloaded_from_its_file(tmp_path):
    image = Image.open(save_image(tmp_path / "a.avif", PIXELS))
    image.paste((9, 9, 9), (0, 0, 96, 64))
    assert (PREPROCESSING.load(image) == 9).all()


@pytest.mark.parametrize(
    ("source_size", "expected_size"),
    [((384, 512), (168, 224)), ((200, 1000), (56, 280)), ((100, 3000), (41, 1227))],
)
def test_auto_size_keeps_short_edge_usable_at_extreme_aspect_ratios(
    tmp_path, prepare, source_size, expected_size
):
    for index in range(8):
        image = Image.fromarray(make_band_image(index % 2, index)[..., 0]).resize(source_size[::-1])
        save_image(tmp_path / f"source/{index % 2}/{index}.png", np.asarray(image))
    dataset_info = prepare(tmp_path / "source").result.dataset
    assert dataset_info.preprocessing.shape[:2] == expected_size
    assert select_backbone(Params(), dataset_info, 8).pretrained


@pytest.mark.parametrize("white_level", [4095, 65535])
def test_intensity_window_is_fitted_on_train_only(tmp_path, prepare, white_level):
    for split, max_value in (("train", white_level), ("test", white_level // 3)):
        for index in range(8):
            ramp = np.linspace(index, max_value, 64).reshape(8, 8).astype(np.uint16)
            save_image(tmp_path / f"source/{split}/{index % 2}/{index}.png", ramp)
    dataset = prepare(tmp_path / "source")
    assert dataset.image_by_id["train/0/0.png"].max() == 255
    assert dataset.image_by_id["test/0/0.png"].max() == 85
    assert dataset.result.dataset.preprocessing.intensity_window.white_level == white_level


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_white(tmp_path, mode):
    path, opaque_mask = tmp_path / "a.png", np.eye(8, dtype=np.uint8)
    if mode == "P":
        image = Image.fromarray(opaque_mask).convert("P")
        image.putpalette([0, 0, 0, 0, 0, 0])
        image.save(path, transparency=0)
    else:
        save_image(path, np.dstack([0 * opaque_mask] * (len(mode) - 1) + [255 * opaque_mask]))
    assert (Preprocessing(8, 8, 1).load(str(path))[..., 0] == 255 - 255 * opaque_mask).all()


@pytest.mark.parametrize(
    ("bit_depth", "color_type", "row", "transparent_color"),
    [
        (4, 0, bytes([0x50]), struct.pack(">H", 5)),
        (16, 0, struct.pack(">2H", 0x8234, 0), struct.pack(">H", 0x8234)),
        (16, 2, struct.pack(">6H", *[0x8234] * 3, 0, 0, 0), struct.pack(">3H", *[0x8234] * 3)),
    ],
)
def test_png_transparent_color_is_applied_at_any_bit_depth(
    tmp_path, bit_depth, color_type, row, transparent_color
):
    header = struct.pack(">2I5B", 2, 1, bit_depth, color_type, 0, 0, 0)
    chunks = [
        b"IHDR" + header,
        b"tRNS" + transparent_color,
        b"IDAT" + zlib.compress(b"\0" + row),
        b"IEND",
    ]
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in chunks:
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(content)
    assert Preprocessing(1, 2, 1).load(str(tmp_path / "a.png")).ravel().tolist() == [255, 0]


def test_mixed_modes_and_sizes_are_converted_to_one_shape(tmp_path, prepare):
    directory = write_class_directories(tmp_path / "source/train")
    Image.fromarray(PIXELS).convert("CMYK").save(directory / "cat/cmyk.jpg", quality=95)
    dataset = prepare(tmp_path / "source", val_fraction=0, test_fraction=0.01)
    assert dataset.splits["train"].images.shape[1:] == (16, 16, 3)
    image = dataset.image_by_id["train/cat/cmyk.jpg"]
    assert compute_mean_error(image[3::8, 3::8], QUADRANT_COLORS) < 6


def test_auto_shape_depends_on_train_only_and_is_capped(tmp_path, prepare):
    write_class_directories(tmp_path / "source/train", images_per_class=3, size=300)
    write_class_directories(tmp_path / "source/test", images_per_class=9, size=16, channels=3)
    assert prepare(tmp_path / "source").result.dataset.preprocessing.shape == (224, 224, 1)


def test_crop_keeps_the_center_and_pad_keeps_every_pixel():
    wide_image = np.array([[10] * 4 + [200] * 4 + [10] * 4] * 4, np.uint8)
    assert (Preprocessing(4, 4, 1, "crop").load(wide_image) == 200).all()
    padded_image = Preprocessing(12, 12, 1, "pad").load(wide_image)[..., 0]
    assert (padded_image[4:8] == wide_image).all() and padded_image.sum() == wide_image.sum()


def test_corrupt_files_are_reported_together_or_skipped(tmp_path, prepare):
    directory = write_class_directories(tmp_path / "source")
    expected_fingerprint = prepare(directory).get_fingerprint()
    content = save_image(directory / "cat/half.jpg", make_band_image(0, 0, size=128)).read_bytes()
    (directory / "cat/half.jpg").write_bytes(content[: len(content) // 2])
    (directory / "dog/empty.png").touch()
    with pytest.raises(SteadfitError, match=r"(?s)skip_unreadable.*cat/half.jpg.*dog/empty.png"):
        prepare(directory)
    dataset = prepare(directory, skip_unreadable=True)
    assert dataset.get_fingerprint() == expected_fingerprint
    assert "cat/half.jpg" in (dataset.directory / "skipped.csv").read_text()


def test_image_above_pixel_limit_is_rejected(tmp_path, prepare, monkeypatch):
    directory = write_class_directories(tmp_path / "source")
    save_image(directory / "cat/big.png", PIXELS)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(SteadfitError, match=r"cat/big\.png: larger than the limit"):
        prepare(directory)


@pytest.mark.parametrize(
    ("write_image", "convert_pixels"),
    [
        (write_png, lambda pixels, _: 16 * pixels.astype("u2")),
        (write_png, lambda pixels, _: 257 * pixels.astype("u2")),
        (write_png, convert_to_12_bit_rgba),
        (partial(write_tiff, compression="lzw"), lambda pixels, _: 16 * pixels.astype("u2")),
        (write_planar_tiff, lambda pixels, _: 4 * pixels.astype("u2")),
    ],
)
def test_high_bit_depth_color_keeps_its_contrast(tmp_path, prepare, write_image, convert_pixels):
    directory = write_high_bit_depth_dataset(tmp_path / "source", write_image, convert_pixels)
    image = prepare(directory).image_by_id["1/3.img"]
    assert compute_mean_error(image, make_band_image(1, 3, channels=3)) < 1


@pytest.mark.parametrize("sentinel", [-9999, 9999, -3.4e38, np.nan])
@pytest.mark.parametrize("row_count", [1, 12])
def test_no_data_sentinel_does_not_affect_other_pixels(tmp_path, prepare, sentinel, row_count):
    def convert_pixels(pixels, index):
        values = pixels[..., 0] / np.float32(255)
        values[:row_count] = sentinel if index < 10 else 0
        return values

    directory = write_high_bit_depth_dataset(tmp_path / "source", write_tiff, convert_pixels)
    image = prepare(directory).image_by_id["1/3.img"]
    assert compute_mean_error(image[12:], make_band_image(1, 3, channels=3)[12:, :, :1]) < 1


@pytest.mark.parametrize(("offset", "scale"), [(290, 0.05), (0, 1e-5), (-90, 0.2), (-1000, 8)])
def test_float_images_keep_their_contrast_at_any_offset_and_scale(tmp_path, prepare, offset, scale):
    def convert_pixels(pixels, _):
        return offset + scale * pixels[..., 0].astype("f4")

    directory = write_high_bit_depth_dataset(tmp_path / "source", write_tiff, convert_pixels)
    assert np.ptp(prepare(directory).image_by_id["1/3.img"]) > 90


def test_image_outside_the_training_intensity_window_is_reported(tmp_path, prepare):
    directory = write_class_directories(tmp_path / "source/train").parent
    write_class_directories(directory / "test", first_seed=50)
    save_image(directory / "test/cat/12-bit.png", 16 * make_band_image(0, 90).astype("u2"))
    with pytest.raises(SteadfitError, match=r"test/cat/12-bit\.png: .* another scale"):
        prepare(directory)
    assert len(prepare(directory, skip_unreadable=True).split_by_id) == 40


def test_white_is_zero_tiff_is_inverted(tmp_path):
    path = tmp_path / "a.tif"
    write_tiff(path, 65535 - 257 * PIXELS[..., 0].astype("u2"), photometric="miniswhite")
    assert compute_mean_error(Preprocessing(64, 96, 1).load(str(path)), PIXELS[..., :1]) == 0


def test_heic_thumbnail_is_ignored(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    preprocessing = Preprocessing(64, 64, 3)
    actual = preprocessing.load(str(save_image(tmp_path / "with.heic", noise, thumbnails=[64])))
    expected = preprocessing.load(str(save_image(tmp_path / "without.heic", noise)))
    assert np.array_equal(actual, expected)


def test_avif_crop_box_is_applied(tmp_path):
    path = save_image(tmp_path / "a.avif", np.pad(PIXELS, ((4, 28), (30, 2), (0, 0))), quality=95)
    path.write_bytes(add_avif_crop_box(path.read_bytes(), (96, 1, 64, 1, 28, 2, -12, 1)))
    assert compute_mean_error(PREPROCESSING.load(str(path))) < 4


@pytest.mark.parametrize("tag", [(0x011A, 2, 4, b"72x\0"), (0x0100, 2, 4, b"big\0")])
def test_exif_orientation_is_applied_despite_a_mistyped_tag(tmp_path, tag):
    entries = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6") + struct.pack("<HHI4s", *tag)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    path = save_image(tmp_path / "a.jpg", PIXELS_BY_ORIENTATION[6].copy(), exif=exif, quality=95)
    assert compute_mean_error(PREPROCESSING.load(str(path))) < 4
