"""Masks in every format. SimpleITK and highdicom write them as the labelling tools do."""

import copy
import gzip
import sys

import highdicom
import nibabel
import nrrd
import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from helpers import DATA, needs_data, save, save_dicom, texture
from PIL import Image
from pydicom.sr.codedict import codes
from pydicom.uid import UltrasoundMultiFrameImageStorage, generate_uid
from scipy.ndimage import binary_dilation, gaussian_filter

import demur
from demur.errors import DemurError, InputError, LimitError
from demur.io.masks.reading import EmptyMaskError, UnreadImageError, looks_like_mask, mask_boxes, referenced_instances

FIRST, SECOND, BOTH = (13, 11, 43, 31), (43, 25, 81, 61), (13, 11, 81, 61)
"""Two lesions that touch."""


def drawn(*boxes, shape=(96, 128)):
    labels = np.zeros(shape, np.uint8)
    for label, (left, top, right, bottom) in enumerate(boxes, 1):
        labels[top:bottom, left:right] = label
    return labels


LABELS = drawn(FIRST, SECOND)
SQUARE = drawn(FIRST, SECOND, shape=(96, 96))
STACK = np.stack([LABELS * 0, drawn(FIRST), LABELS * 0, LABELS, LABELS * 0])


@pytest.fixture
def image(tmp_path):
    return save(tmp_path / "image.png")


@pytest.fixture
def square(tmp_path):
    return save(tmp_path / "square.png", texture(shape=(96, 96)))


@pytest.fixture
def cine(tmp_path):
    return save_source(tmp_path / "cine.dcm", np.stack([texture(seed) for seed in range(5)]))


def save_source(path, pixels, **elements):
    blank = dict.fromkeys(("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"), "")
    blank |= dict.fromkeys(("StudyID", "StudyDate", "StudyTime"), "")
    uids = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    if pixels.ndim == 3:
        uids["SOPClassUID"] = UltrasoundMultiFrameImageStorage
    return save_dicom(path, pixels, Modality="US", **blank, **uids, **elements)


def boxes(mask, image, components=False):
    return [found.box for found in mask_boxes(mask, image, None, "components" if components else "whole")]


def coloured(*colours, labels=LABELS):
    return np.array(colours, np.uint8)[labels]


def save_palette(path, indices, colours, **options):
    picture = Image.fromarray(indices)
    picture.putpalette(np.array(colours, np.uint8).tobytes())
    picture.save(path, **options)
    return path


def with_rim(labels):
    return np.where(binary_dilation(labels, iterations=4) & (labels == 0), 255, labels).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "value", "options"), [("a.png", 1, {}), ("b.png", 255, {}), ("c.jpg", 255, {"quality": 30})]
)
def test_plain_masks(tmp_path, image, name, value, options):
    mask = (drawn(FIRST, (70, 50, 101, 81)) > 0) * np.uint8(value)
    path = save(tmp_path / name, mask, **options)
    assert boxes(path, image) == [(13, 11, 101, 81)] and looks_like_mask(path)
    larger = save(tmp_path / "larger.png", texture(shape=(192, 256)))
    assert boxes(path, larger, True) == [(26, 22, 86, 62), (140, 100, 202, 162)]
    with pytest.raises(InputError, match="another shape"):
        boxes(path, save(tmp_path / "turned.png", texture().T))
    with pytest.raises(EmptyMaskError):
        boxes(save(tmp_path / name, mask * 0, **options), image)
    assert looks_like_mask(path)


VOC = [(0, 0, 0), (128, 0, 0), (0, 128, 0), *[(224, 224, 192)] * 253]
LABELLED = {
    "small labels": lambda path: save(path, LABELS),
    "a dim label and a bright one": lambda path: save(path, coloured(0, 38, 255)),
    "16 bits": lambda path: save(path, LABELS.astype(np.uint16) ** 9),
    "viridis": lambda path: save(path, coloured((68, 1, 84), (33, 145, 140), (253, 231, 36))),
    "on white": lambda path: save(path, coloured(255, 0, 128)),
    "on nothing": lambda path: save(path, coloured((255, 255, 255, 0), (255, 0, 0, 99), (0, 0, 255, 99))),
    "black on nothing": lambda path: save(path, coloured((0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 128))),
    "a palette with a white 0": lambda path: save_palette(path, LABELS, [(255,) * 3, (0,) * 3, (9,) * 3]),
    "a palette of one colour": lambda path: save_palette(path, LABELS, [(0, 0, 0)] * 3),
    "a reordered palette": lambda path: save_palette(path, coloured(2, 0, 1), [(255,) * 3, (99,) * 3, (0,) * 3]),
    "VOC's rim": lambda path: save_palette(path, with_rim(LABELS), VOC),
    "VOC's rim in grey": lambda path: save(path, with_rim(LABELS)),
    "DICOM": lambda path: save_dicom(path, LABELS),
    "inverted DICOM": lambda path: save_dicom(path, 4095 - LABELS.astype(np.uint16) * 2000, "MONOCHROME1", 12),
}


@pytest.mark.parametrize("kind", LABELLED)
def test_labels_on_any_background(tmp_path, image, kind):
    mask = LABELLED[kind](tmp_path / "mask.png")
    assert boxes(mask, image) == [BOTH] and boxes(mask, image, True) == [FIRST, SECOND]
    assert looks_like_mask(mask)


@pytest.mark.parametrize("colours", [(255, 0, 0), ((68, 1, 84), (253, 231, 36), (253, 231, 36)), (0, 255, 100)])
@pytest.mark.parametrize("name", ["lossy.jpg", "lossy.webp", "soft.png"])
def test_noise_and_soft_outlines(tmp_path, image, colours, name):
    values = coloured(*colours)
    mask = save(tmp_path / name, gaussian_filter(values, 1, axes=(0, 1)) if name == "soft.png" else values)
    assert np.abs(np.subtract(boxes(mask, image), BOTH)).max() <= 1 and looks_like_mask(mask)


@pytest.mark.parametrize("black", [0, 2])
def test_a_lossy_mask_that_was_saved_again_as_png(tmp_path, image, black):
    with Image.open(save(tmp_path / "a.jpg", coloured(0, 255, 255), quality=40)) as lossy:
        for values in (np.asarray(lossy), coloured(black, 255, 255)):
            assert boxes(save(tmp_path / "a.png", values), image, True) == [BOTH]


def test_a_lesion_may_fill_most_of_the_picture(tmp_path, image):
    assert boxes(save(tmp_path / "a.png", drawn((0, 0, 100, 96)) * 255), image) == [(0, 0, 100, 96)]


def test_one_value_all_over(tmp_path, image):
    with pytest.raises(EmptyMaskError):
        boxes(save(tmp_path / "a.png", coloured((68, 1, 84), labels=LABELS * 0)), image)
    with pytest.raises(InputError, match="either empty or marks everything"):
        boxes(save(tmp_path / "a.png", LABELS * 0 + 255), image)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_picture_or_an_overlay_is_no_mask(tmp_path, image, name):
    overlay = np.where(LABELS[..., None] > 0, np.uint8([255, 0, 0]), texture()[..., None] // 2)
    for values in (texture(), overlay, np.pad(texture()[30:-30, 30:-30], 30)):
        mask = save(tmp_path / name, values)
        assert not looks_like_mask(mask)
        with pytest.raises(InputError, match="picture, or of an overlay"):
            boxes(mask, image)


@pytest.mark.parametrize("tissue", [24, 36])
def test_a_frame_that_is_half_shadow_is_no_mask(tmp_path, tissue):
    frame = ((texture(shape=(240, 256), grain=4) / 255) ** 3 * 180 + tissue).astype(np.uint8)
    frame[:3] = frame[:, :3] = frame[:, -3:] = tissue + 12
    frame[128:], frame[60:64, 60:64] = 0, 255
    assert not looks_like_mask(save(tmp_path / "a.jpg", frame, quality=95))


def test_whose_fault_it_is(tmp_path, image):
    mask, broken = save(tmp_path / "mask.png", LABELS), tmp_path / "broken.png"
    broken.write_bytes(b"nothing")
    with pytest.raises(UnreadImageError, match=r"broken.png"):
        boxes(mask, broken)
    for name in ("broken.png", "absent.png", "absent.nii"):
        with pytest.raises(InputError, match=name) as raised:
            boxes(tmp_path / name, image)
        assert raised.type is InputError and not looks_like_mask(tmp_path / name)


def test_the_images_pixels_are_not_decoded(tmp_path, image):
    image.write_bytes(image.read_bytes()[:500])
    assert boxes(save(tmp_path / "mask.png", LABELS), image) == [BOTH]


def save_with_itk(path, labels, source, orientation=None):
    """As ITK-SNAP and Slicer do: on the grid that ITK reads from the image."""
    grid = sitk.ReadImage(source)
    if grid.GetDimension() == 2:
        grid = sitk.JoinSeries(grid)
    mask = sitk.GetImageFromArray(labels.reshape(grid.GetSize()[::-1]))
    mask.CopyInformation(grid)
    sitk.WriteImage(sitk.DICOMOrient(mask, orientation) if orientation else mask, path, useCompression=True)
    return path


def save_segmentation(path, labels, source, kind="BINARY"):
    descriptions = [
        highdicom.seg.SegmentDescription(number, "mass", codes.SCT.Tissue, codes.SCT.Mass, "MANUAL")
        for number in (1, 2)
    ]
    if kind == "FRACTIONAL":
        labels = np.stack([labels == 1, labels == 2], -1).reshape(-1, *labels.shape[-2:], 2) * 0.7 + 0.1
    made_by = dict.fromkeys(("manufacturer", "manufacturer_model_name", "software_versions"), "test")
    identity = generate_uid(), 1, generate_uid(), 1
    highdicom.seg.Segmentation(
        [pydicom.dcmread(source)], labels, kind, descriptions, *identity, device_serial_number="1", **made_by
    ).save_as(path)
    return path


def save_cine_segmentation(path, cine):
    """highdicom takes one frame of an image that has no geometry, so the others are added to it."""
    still = save_source(path, texture(), SOPInstanceUID=pydicom.dcmread(cine).SOPInstanceUID)
    segmentation = pydicom.dcmread(save_segmentation(path, LABELS, still))
    groups = segmentation.PerFrameFunctionalGroupsSequence
    groups.append(copy.deepcopy(groups[0]))
    for group, number in zip(groups, (4, 4, 2), strict=True):
        group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = number
    segmentation.NumberOfFrames = 3
    segmentation.PixelData += segmentation.PixelData[: LABELS.size // 8]
    segmentation.save_as(path)


STACKS = {
    "mask.tif": lambda path, cine: tifffile.imwrite(path, STACK),
    "mask.dcm": lambda path, cine: save_dicom(path, STACK),
    "mask.nii.gz": lambda path, cine: save_with_itk(path, STACK, cine),
    "backwards.nrrd": lambda path, cine: save_with_itk(path, STACK, cine, "RPI"),
    "seg.dcm": save_cine_segmentation,
}


@pytest.mark.parametrize("name", STACKS)
def test_a_mask_belongs_to_its_frame(tmp_path, cine, image, name):
    STACKS[name](mask := tmp_path / name, cine)
    assert [own[:2] for own in mask_boxes(mask, cine, None, "whole")] == [(BOTH, 3)]
    assert [own[:2] for own in mask_boxes(mask, cine, None, "components")] == [(FIRST, 3), (SECOND, 3)]
    assert [own[:2] for own in mask_boxes(mask, cine, 1, "whole")] == [(FIRST, 1)]
    with pytest.raises(InputError, match="nothing on frame 2, and most on frame 3"):
        mask_boxes(mask, cine, 2, "whole")
    with pytest.raises(InputError, match=r"frames|another image"):
        boxes(mask, image)


def test_a_flat_mask_on_a_cine_asks_for_its_frame(tmp_path, cine, image):
    for mask in (save(tmp_path / "a.png", LABELS), save_with_itk(tmp_path / "a.nrrd", LABELS, image)):
        assert [own[:2] for own in mask_boxes(mask, cine, 4, "whole")] == [(BOTH, 4)]
        with pytest.raises(InputError, match="column called frame"):
            boxes(mask, cine)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("shape", [(96, 128), (67, 85)])
def test_dicom_segmentations(tmp_path, kind, shape):
    source, other = (save_source(tmp_path / name, texture(shape=shape)) for name in ("a.dcm", "b.dcm"))
    mask = save_segmentation(tmp_path / "seg.dcm", drawn(FIRST, SECOND, shape=shape), source, kind)
    assert [own[:2] for own in mask_boxes(mask, source, None, "components")] == [
        (FIRST, None),
        (SECOND, None),
    ] and looks_like_mask(mask)
    assert referenced_instances(pydicom.dcmread(mask), mask.name) == (pydicom.dcmread(source).SOPInstanceUID,)
    with pytest.raises(InputError, match=r"another image than b.dcm"):
        boxes(mask, other)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("orientation", [None, "RAS", "LAS", "PLS", "ARI", "SLP"])
def test_volumes_are_placed_by_their_geometry(tmp_path, square, suffix, orientation):
    geometry = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "ImagePositionPatient": [5, 60, 7]}
    sagittal = save_source(tmp_path / "a.dcm", texture(shape=(96, 96)), PixelSpacing=[0.5, 0.25], **geometry)
    for source in (square, sagittal):
        mask = save_with_itk(tmp_path / f"mask{suffix}", SQUARE, source, orientation)
        assert boxes(mask, source, True) == [FIRST, SECOND] and looks_like_mask(mask)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_volumes_with_two_axes_or_four(tmp_path, square, suffix):
    flat = sitk.GetImageFromArray(SQUARE)
    for volume in (flat, sitk.JoinSeries(sitk.JoinSeries(flat)) if suffix != ".nrrd" else sitk.Compose(flat, flat)):
        sitk.WriteImage(volume, tmp_path / f"a{suffix}")
        assert boxes(tmp_path / f"a{suffix}", square) == [BOTH]


def test_a_bare_array_may_lie_either_way_round(tmp_path, square, image):
    nibabel.save(nibabel.Nifti1Image(SQUARE, np.eye(4)), tmp_path / "a.nii")
    nrrd.write(str(tmp_path / "a.nrrd"), SQUARE)
    nrrd.write(str(tmp_path / "rows.nrrd"), LABELS)
    for name, source, cause in (
        ("a.nii", square, "mirrored"),
        ("a.nrrd", square, "either"),
        ("rows.nrrd", image, "96"),
    ):
        with pytest.raises(InputError, match=cause):
            boxes(tmp_path / name, source)


@pytest.mark.parametrize("notes_its_grid", [True, False])
def test_slicers_cropped_layers(tmp_path, cine, notes_its_grid):
    overlapping = (30, 20, 81, 61)
    layers = np.stack([drawn(FIRST), drawn(overlapping)])[:, 11:61, 13:81].transpose(0, 2, 1)[..., None]
    header = {
        "space": "left-posterior-superior",
        "kinds": ["list", "domain", "domain", "domain"],
        "space directions": [[np.nan] * 3, *np.diag([0.5, 0.5, 1])],
        "space origin": [6.5, 5.5, 3],
        "Segmentation_ReferenceImageExtentOffset": "13 11 3",
    }
    if notes_its_grid:
        grid = "-0.5;0;0;0;0;-0.5;0;0;0;0;1;0;0;0;0;1;0;127;0;95;0;4;"
        header["Segmentation_ConversionParameters"] = f"Smoothing factor|0.5|.&Reference image geometry|{grid}|.&"
    nrrd.write(str(mask := tmp_path / "a.seg.nrrd"), layers, header)
    assert sitk.ReadImage(mask).TransformPhysicalPointToIndex((0, 0, 0)) == (-13, -11, -3)
    assert [own[:2] for own in mask_boxes(mask, cine, None, "components")] == [(FIRST, 3), (overlapping, 3)]
    with pytest.raises(InputError, match=r"outside its image|128 x 96 x 5"):
        boxes(mask, save(tmp_path / "single.png"))


def test_volumes_that_are_refused(tmp_path, image):
    header = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: {}\nencoding: gzip\n{}\n"
    files = {
        "huge.nrrd": (header.format("9999 9999 99", "").encode(), LimitError, "limit"),
        "more.nrrd": (header.format("128 96 1", "").encode() + gzip.compress(bytes(10**6)), InputError, "damaged"),
        "apart.nrrd": (header.format("128 96 1", "data file: image.png\n").encode(), InputError, "another file"),
        "cut.nii.gz": (save_with_itk(tmp_path / "a.nii.gz", LABELS, image).read_bytes()[:-6], InputError, "damaged"),
        "scan.nii": (save_with_itk(tmp_path / "a.nii", texture(), image).read_bytes(), InputError, "shades"),
        "none.nii": (save_with_itk(tmp_path / "a.nii", LABELS * 0, image).read_bytes(), EmptyMaskError, "empty"),
        "a.mha": (b"ObjectType = Image", InputError, "ITK image"),
    }
    for name, (content, error, cause) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(error, match=cause):
            boxes(tmp_path / name, image)


@pytest.mark.parametrize(("name", "library"), [("a.nii", "nibabel"), ("a.nrrd", "nrrd")])
def test_the_extra_is_named(tmp_path, image, monkeypatch, name, library):
    mask = save_with_itk(tmp_path / name, LABELS, image)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(DemurError, match=r"\[masks\]") as raised:
        boxes(mask, image)
    assert not isinstance(raised.value, InputError)


@needs_data
def test_real_masks_are_told_from_real_images():
    assert all(map(looks_like_mask, (DATA / "formats/masks").iterdir()))
    images = [*sorted(DATA.glob("*/**/*.jp*g"))[::150], *(DATA / "formats/dicom").iterdir()]
    assert [path for path in images if looks_like_mask(path) and "mask" not in path.parent.name] == []


def test_a_dataframes_images_take_no_masks_from_another_cohorts_folder(tmp_path):
    image = save(tmp_path / "ours" / "images" / "a.png")
    for twin in ("one", "other"):
        save(tmp_path / f"{twin}_study_masks" / "a.png", np.pad(np.full((20, 20), 255, np.uint8), ((38, 38), (54, 54))))
    assert demur.read_cohort(pd.DataFrame({"image": [image]})).boxed == 0
