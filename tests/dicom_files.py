"""DICOM files in memory, sound and damaged."""

import io

import pydicom
from helpers import save_dicom, texture
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

GREY = texture() // 2 + 60


def changed(content, **elements):
    dataset, out = pydicom.dcmread(io.BytesIO(content)), io.BytesIO()
    dataset.update(elements)
    dataset.save_as(out)
    return out.getvalue()


def plain(pixels=GREY, photometric="MONOCHROME2", bits=8, **elements):
    return save_dicom(io.BytesIO(), pixels, photometric, bits, **elements).getvalue()


def packed(frames, syntax=uid.JPEGBaseline8Bit, like=GREY, photometric="MONOCHROME2", **elements):
    dataset, out = pydicom.dcmread(io.BytesIO(plain(like, photometric))), io.BytesIO()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update({"PixelData": encapsulate(frames), "NumberOfFrames": len(frames)} | elements)
    dataset.save_as(out)
    return out.getvalue()


def jpeg(pixels=GREY, **options):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "JPEG", quality=95, **options)
    return out.getvalue()


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def holed(content, start, length=256):
    return content[:start] + bytes(length) + content[start + length :]


def deflated(content):
    dataset, out = pydicom.dcmread(io.BytesIO(content)), io.BytesIO()
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(out)
    return out.getvalue()
