"""One report for each exam: when it is made, what it says, and what replaces it."""

import io
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from dicom_tools import answered, needs_programs, reopened, ultrasound, with_exam_certificate
from highdicom import sr
from PIL import Image
from pydicom import dcmread, uid
from workbench import Reader, triage_all

from demur.apps.dicom_node import results
from demur.apps.dicom_node.intake import RETIRED_ULTRASOUND, Live, node_state, take_in
from demur.apps.dicom_node.outbox import Gatherer, Outbox
from demur.apps.workbench.database import MIGRATIONS
from demur.apps.workbench.workspace import DATABASE, Workspace
from demur.data.policy import TIERS
from demur.data.recipe import Wording
from demur.model.loaded import predictor_of


@pytest.fixture
def workspace(finder_model, tmp_path):
    with closing(Workspace(predictor_of(finder_model), tmp_path / "work")) as own:
        yield own


@pytest.fixture
def send(workspace, tmp_path):
    def send(image, **elements):
        file = ultrasound(tmp_path / "one.dcm", image if isinstance(image, list) else [image], **elements)
        take_in(
            workspace, uid.UltrasoundImageStorage, instance := dcmread(file).SOPInstanceUID, file.read_bytes(), True
        )
        return instance

    return send


def delivered(workspace):
    """The reports and the captures that the archive would get now."""
    parcels = answered(workspace)
    for parcel in parcels:
        Outbox(workspace).sent(parcel)
    objects = [dcmread(io.BytesIO(own.content)) for own in parcels]
    return [own for own in objects if own.Modality == "SR"], [own for own in objects if own.Modality != "SR"]


def items(report, meaning):
    found = sr.utils.find_content_items(report, recursive=True)
    return [own for own in found if meaning in own.ConceptNameCodeSequence[0].CodeMeaning]


def codes(report, meaning):
    return [own.ConceptCodeSequence[0].CodeValue for own in items(report, meaning)]


def numbers(report, meaning):
    return [float(own.MeasuredValueSequence[0].NumericValue) for own in items(report, meaning)]


def images_of(report):
    (study,) = report.get("CurrentRequestedProcedureEvidenceSequence") or report.PertinentOtherEvidenceSequence
    return {own.ReferencedSOPInstanceUID for own in study.ReferencedSeriesSequence[0].ReferencedSOPSequence}


def replaced(report):
    series = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    return {own.ReferencedSOPInstanceUID for own in series[0].ReferencedSOPSequence}


def test_a_study_waits_until_it_is_quiet_and_keeps_its_images_until_it_is_sent(workspace, send, rows, monkeypatch):
    def on_disk():
        triage_all(workspace)
        workspace.expire_pixels(0)
        return len(list((workspace.folder / "images").iterdir()))

    def at(seconds):
        monkeypatch.setattr("time.time", lambda: seconds)

    at(1000)
    gatherer = Gatherer(workspace, 60, Live())
    send(rows.image[0])
    at(1050)
    send(rows.image[1])
    at(1100)
    assert not gatherer.step() and on_disk() == 2
    restarted = Gatherer(workspace, 60, Live())
    at(1150)
    assert not restarted.step()
    at(1161)
    assert restarted.step() and on_disk() == 2
    assert [len(own) for own in delivered(workspace)] == [1, 1] and on_disk() == 0


def test_without_an_exam_certificate_it_sends_sizes_and_no_tier_and_names_what_is_left_out(workspace, send, rows):
    send(rows.image[0], PixelSpacing=[0.2, 0.2])
    send(rows.image[1], ImageType=["ORIGINAL", "PRIMARY", "SMALL PARTS", "0011"])
    send(rows.image[2], BodyPartExamined="KIDNEY")
    send(rows.image[3], Rows=999)
    (report,), (_,) = delivered(workspace)
    assert codes(report, "Reason") == ["NO_CERTIFICATE"] and not items(report, "tier") + items(report, "Probability")
    assert sorted(codes(report, "Not in the score")) == ["DOPPLER", "UNREADABLE", "WRONG_EXAM"]
    left, top, _, _, right, bottom, *_ = items(report, "Image Region")[0].GraphicData
    assert numbers(report, "Longest side")[0] == pytest.approx(0.2 * max(right - left, bottom - top), abs=0.1)


def test_a_certified_exam_has_a_tier_and_a_probability_only_if_a_lesion_is_found(workspace, send, rows, empty_frames):
    reopened(workspace, with_exam_certificate(workspace.predictor))
    send(list(rows.image[:3]), patient="A")
    send(empty_frames / "empty-0.png", patient="B")
    (found, empty), captures = delivered(workspace)
    assert len(codes(found, "tier")) == len(codes(empty, "tier")) == 1 and len(captures) == 2
    assert 0 < numbers(found, "Probability")[0] < 1 and not items(empty, "Probability") + items(empty, "Image Region")


def test_a_frame_with_two_lesions_has_both_in_the_report_and_the_capture(workspace, send, rows, tmp_path):
    for first, second in zip(rows.image[:20:2], rows.image[1:20:2], strict=True):
        pair = np.hstack([np.asarray(Image.open(own).convert("L")) for own in (first, second)])
        Image.fromarray(pair).save(tmp_path / "pair.png")
        send(tmp_path / "pair.png", patient=first[-12:])
        (report,), (capture,) = delivered(workspace)
        if len(regions := items(report, "Image Region")) > 1:
            break
    assert len(regions) > 1
    coloured = np.ptp(capture.pixel_array, axis=2) > 40
    for region in regions:
        left, top = np.round(np.array(region.GraphicData[:2]) * capture.Columns / pair.shape[1]).astype(int)
        assert coloured[max(top - 1, 0) : top + 3, max(left - 1, 0) : left + 3].any()


def test_sides_are_apart_and_a_late_image_replaces_only_the_reports_that_it_changes(workspace, send, rows):
    send(rows.image[0], ImageLaterality="L")
    send(rows.image[1], ImageLaterality="R")
    (left, right), _ = delivered(workspace)
    assert [codes(own, "Side") for own in (left, right)] == [["LEFT"], ["RIGHT"]]
    assert "PredecessorDocumentsSequence" not in left
    send(rows.image[2], Laterality="L")
    (again,), _ = delivered(workspace)
    assert replaced(again) == {left.SOPInstanceUID} != {again.SOPInstanceUID}
    send(rows.image[3])
    (whole,), _ = delivered(workspace)
    assert replaced(whole) == {own.SOPInstanceUID for own in (left, right, again)} and not codes(whole, "Side")


def test_a_late_image_gets_no_tier_from_a_study_whose_other_images_are_deleted(workspace, send, rows):
    reopened(workspace, with_exam_certificate(workspace.predictor))
    send(rows.image[0])
    delivered(workspace)
    workspace.expire_pixels(0)
    send(rows.image[1])
    (report,), _ = delivered(workspace)
    assert codes(report, "tier") == ["REVIEW"] and codes(report, "Not in the score") == ["UNREADABLE"]


@needs_programs
def test_results_with_a_tier_a_side_sizes_and_a_predecessor_are_valid(workspace, send, rows, tmp_path):
    reopened(workspace, with_exam_certificate(workspace.predictor))
    for images in (rows.image[0], list(rows.image[1:3])):
        send(images, Laterality="L", PixelSpacing=[0.2, 0.2])
        parcels = answered(workspace)
    assert len(parcels) == 4
    for parcel in parcels:
        (tmp_path / "result").write_bytes(parcel.content)
        verdict = subprocess.run(["dciodvfy", tmp_path / "result"], capture_output=True, errors="replace", check=False)
        assert "Error" not in verdict.stderr and ("SCImage" in verdict.stderr or "SR" in verdict.stderr), verdict.stderr


def test_studies_with_one_accession_number_stay_apart(workspace, send, rows):
    sent = [send(rows.image[at], StudyInstanceUID=f"1.{at}", AccessionNumber="ANON") for at in range(2)]
    assert [images_of(own) for own in delivered(workspace)[0]] == [{own} for own in sent]


def test_a_result_packed_under_an_earlier_answer_key_is_made_again(workspace, send, rows):
    send(rows.image[0])
    first = answered(workspace)
    assert answered(workspace) == first
    reopened(workspace, replace(workspace.predictor, id="another"))
    (report,), (capture,) = delivered(workspace)
    assert report.ManufacturerModelName == capture.ManufacturerModelName == "another"


def as_the_last_release_stored_it(workspace, folder):
    """Its images were the cases, and their details had no date, accession number or side."""
    folder.mkdir()
    (workspace.folder / "images").rename(folder / "images")
    with closing(sqlite3.connect(folder / DATABASE)) as old:
        old.executescript(f"{MIGRATIONS[0]} {MIGRATIONS[1]} PRAGMA user_version = 2")
        old.execute("ATTACH ? AS new", [str(workspace.folder / DATABASE)])
        old.executescript("""
            INSERT INTO main.images SELECT * FROM new.images;
            INSERT INTO main.views SELECT * FROM new.views;
            INSERT INTO main.cases SELECT number, revision, id, patient, study, plan, inputs, label, conflict, removed
            FROM new.cases WHERE exam NOTNULL;
            INSERT INTO main.changes SELECT revision, number, kind, author, at, undoes,
                json_remove(state, '$.details.date', '$.details.accession', '$.opinions[0].source')
            FROM new.changes WHERE number IN (SELECT number FROM main.cases);
            INSERT INTO main.instances SELECT key, number, digest, set_aside, times FROM new.instances;
            INSERT INTO main.readers VALUES ('bo', 1);
            INSERT INTO main.outbox (number, kind, state) VALUES (1, 'report', 'sent'), (3, 'report', 'packed'),
                (4, 'report', 'sent');
        """)
    return closing(Workspace(workspace.predictor, folder))


def test_the_last_releases_images_become_exams_and_keep_their_labels_to_themselves(workspace, send, new_rows, tmp_path):
    for at, patient in enumerate("AAB"):
        send(new_rows.image[at], patient=patient)
    for number, label in ((1, "benign"), (1, "malignant"), (3, "benign"), (4, "benign")):
        Reader(workspace).label(number, label)
    with as_the_last_release_stored_it(workspace, tmp_path / "old") as upgraded:
        (report,), _ = delivered(upgraded)
        assert report.PatientID == "A" and items(report, "Comment")[1].TextValue.startswith("2 images")
        assert node_state(upgraded, Live(), "", True, [])["sent"] == 4
        cy = Reader(upgraded, "Cy", blind=False)
        first, second = cy.entries().values()
        assert (first["details"]["patient"], first["details"]["date"], first["label"]) == ("A", "2024-01-05", "")
        assert sorted(own["label"] for own in first["frames"]) == ["benign", "malignant"]
        assert [own["what"].partition(". ")[2] for own in first["history"] if own["author"] == "Ada"] == [
            "Label: benign",
            "Label: malignant",
            "Label: benign",
        ]
        assert cy.groups() == {"images_only": [first["number"], second["number"]]}
        assert set(cy.export(tmp_path / "exams.csv", "exams").label) == {""}
        assert sorted(cy.export(tmp_path / "images.csv").label) == ["benign", "benign", "malignant"]
        bo = Reader(upgraded, "Bo")
        assert [bo.label(own["number"], "benign")["opinions"][0]["blind"] for own in (first, second)] == [False, True]
        late = ultrasound(tmp_path / "late.dcm", new_rows.image[5:6], "B")
        take_in(upgraded, uid.UltrasoundImageStorage, "1.2.3", late.read_bytes(), True)
        assert [len(own["frames"]) for own in cy.entries().values()] == [2, 2]


def test_a_label_is_set_aside_when_its_side_is_joined_with_the_other(workspace, send, rows):
    send(rows.image[0], ImageLaterality="L")
    ada = Reader(workspace, blind=False)
    ada.label(ada.get("order")[0], "benign")
    send(rows.image[1], ImageLaterality="R")
    assert [(own["details"]["side"], own["label"]) for own in ada.entries().values()] == [
        ("left", "benign"),
        ("right", ""),
    ]
    send(rows.image[2])
    (whole,) = ada.entries().values()
    assert (len(whole["frames"]), whole["label"]) == (3, "") and "set aside" in str(whole["history"])


def test_the_copy_under_a_wrong_patient_counts_only_until_it_is_removed(workspace, send, new_rows):
    for patient in ("WRONG", "RIGHT"):
        for image in new_rows.image[:3]:
            send(image, patient=patient)
    ada = Reader(workspace)
    wrong, right = ada.get("order")
    ada.label(right, "benign")
    assert ada.groups() == {"waiting": [wrong, right]}
    answered(workspace)
    assert ada.groups() == {"after": [wrong], "copy": [right]}
    ada.post(f"cases/{wrong}/removed", removed=True)
    assert ada.groups() == {"counted": [right], "copy": [wrong]}
    (provisional,) = ada.answering(True, "standing")["sections"]
    reopened(workspace, with_exam_certificate(workspace.predictor))
    assert provisional["heading"].startswith("Provisional")
    assert "rovisional" not in str(Reader(workspace).get("standing")["sections"][0])


@pytest.mark.parametrize("sop_class", RETIRED_ULTRASOUND)
def test_a_retired_class_gets_results_that_keep_its_frame_side_and_lossy_flag(workspace, send, rows, sop_class):
    send(list(rows.image[:3]), SOPClassUID=sop_class, LossyImageCompression="01", Laterality="R")
    (report,), (capture,) = delivered(workspace)
    classes = {own.value for own in (*report.iterall(), *capture.iterall()) if own.keyword == "ReferencedSOPClassUID"}
    assert classes == {sop_class} and capture.SourceImageSequence[0].ReferencedFrameNumber in (1, 2, 3)
    assert (capture.LossyImageCompression, capture.ImageLaterality) == ("01", "R")


@pytest.mark.parametrize("words", ["Überprüfung, résultat", "请医生复核"])
def test_wording_in_any_script_is_kept_in_the_report_and_is_no_row_of_boxes(workspace, send, rows, words):
    def worded(text):
        model, wording = with_exam_certificate(workspace.predictor), dict.fromkeys(TIERS, text)
        reopened(workspace, replace(model, card=model.card.model_copy(update={"wording": Wording(**wording)})))
        send(rows.image[0], patient=f"P{len(workspace.cases.where('1'))}", SpecificCharacterSet="")
        (report,), (capture,) = delivered(workspace)
        return report, capture.pixel_array[512 * 176 // 224 :][:52]

    report, lines = worded(words)
    assert words in items(report, "Comment")[0].TextValue
    font = results._font_for(words)
    assert font or not words.startswith("Ü")
    assert np.array_equal(lines, worded("\U0010fffd")[1]) == (font is None)
