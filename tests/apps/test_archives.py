"""What a DICOM archive exports: discs, objects that are no images, and patients in the headers."""

import pydicom
import pytest
from helpers import read, save, save_dicom, texture
from pydicom import uid
from pydicom.fileset import FileSet

from demur.errors import InputError


def scan(path, seed=0, **elements):
    path.parent.mkdir(parents=True, exist_ok=True)
    usual = {"PatientID": f"P{seed}", "StudyInstanceUID": uid.generate_uid(), "SeriesInstanceUID": uid.generate_uid()}
    return save_dicom(path, texture(seed), **usual | elements)


@pytest.fixture
def disc(tmp_path):
    files = FileSet()
    for seed in range(3):
        dated = {"StudyDate": "20240101", "StudyTime": "1200", "StudyID": "1", "Modality": "US"}
        files.add(scan(tmp_path / f"{seed}.dcm", seed, SeriesNumber=1, InstanceNumber=1, **dated))
    files.write(tmp_path / "disc")
    save(tmp_path / "disc/IHE_PDI/preview.jpg")
    save(tmp_path / "disc/VIEWER/logo.png")
    return tmp_path / "disc"


@pytest.mark.parametrize("given", ["", "DICOMDIR"])
def test_a_disc_gives_its_scans_alone(disc, given):
    cohort = read(disc / given)
    assert list(cohort.cases.label) == [""] * 3
    assert cohort.cases.patient.nunique() == 3
    assert sorted(what.name for what, _ in cohort.account.set_aside) == ["logo.png", "preview.jpg"]


def test_a_scan_that_the_disc_has_lost_stays_a_case(disc):
    next(disc.rglob("IM*")).unlink()
    assert sorted(view.path.exists() for (view,) in read(disc).views) == [False, True, True]


@pytest.mark.parametrize("kind", [uid.BasicTextSRStorage, uid.RTDoseStorage, uid.XRayRadiationDoseSRStorage])
def test_objects_that_are_no_images_are_set_aside(tmp_path, kind):
    scan(tmp_path / "scan.dcm")
    other = pydicom.dcmread(scan(tmp_path / "other.dcm", 1))
    other.SOPClassUID = other.file_meta.MediaStorageSOPClassUID = kind
    other.save_as(tmp_path / "other.dcm")
    cohort = read(tmp_path)
    assert list(cohort.cases.id) == ["scan"]
    assert [what.name for what, _ in cohort.account.set_aside] == ["other.dcm"]


def test_a_uid_is_a_whole_id(tmp_path):
    names = ["1.2.840.1234.5", "1.2.840.1234.6"]
    for seed, name in enumerate(names):
        scan(tmp_path / name, seed)
    assert list(read(tmp_path).cases.id) == names


@pytest.mark.parametrize("patient", ["ANONYMOUS", "Anonymized", "4711"])
def test_one_id_for_everyone_is_asked_about(tmp_path, patient):
    for seed in range(3):
        scan(tmp_path / f"{seed}.dcm", seed, PatientID=patient, PatientName=f"Subject^{seed}")
    with pytest.raises(InputError, match="'patient': 'none'"):
        read(tmp_path)
    assert read(tmp_path, columns={"patient": "none"}).cases.patient.nunique() == 3


def test_one_patients_files_are_not_asked_about(tmp_path):
    for seed in range(3):
        scan(tmp_path / f"{seed}.dcm", seed, PatientID="4711", PatientName="Subject^1")
    assert read(tmp_path).cases.patient.nunique() == 1
