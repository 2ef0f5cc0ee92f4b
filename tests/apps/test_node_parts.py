"""The node's options, limits, retention and drift alarm, in this process."""

import io
import socket
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest
from dicom_tools import answered, ultrasound
from pydicom import dcmread, uid
from pynetdicom import AE
from servers import wait_until

import demur
from demur.apps.dicom_node.drift import DriftWatch
from demur.apps.dicom_node.intake import Live, node_state, take_in
from demur.apps.dicom_node.node import Node
from demur.apps.dicom_node.outbox import Outbox
from demur.apps.dicom_node.settings import Archive, Caller, NodeSettings
from demur.apps.workbench.workspace import Workspace
from demur.errors import InputError
from demur.io.phantoms import write_empty_frames
from demur.model.loaded import predictor_of


@pytest.fixture
def workspace(finder_model, tmp_path):
    own = Workspace(predictor_of(finder_model), tmp_path / "work")
    yield own
    own.close()


def receive(workspace, file, instance=None):
    take_in(workspace, uid.UltrasoundImageStorage, instance or dcmread(file).SOPInstanceUID, file.read_bytes(), False)


def triaged(workspace):
    answered(workspace)
    return workspace.database.rows("SELECT number, tier, probability FROM triaged")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dicom_port": 0, "workspace": None}, "needs workspace="),
        ({"dicom_port": 0, "dicom_host": "0.0.0.0"}, "dicom_allow="),
        ({"send_to": "A@127.0.0.1:104"}, "which dicom_port starts"),
        ({"dicom_port": 0, "send_to": "127.0.0.1:104"}, "TITLE@HOST:PORT"),
        ({"dicom_port": 0, "dicom_title": "x" * 17}, "1 to 16"),
        ({"dicom_port": 0, "dicom_allow": "10.0.0.5"}, "PACS@10.0.0.5"),
        ({"dicom_port": 0, "dicom_allow": "PACS@10.0.0.5:104"}, "no port"),
        ({"dicom_port": 0, "dicom_cert": "absent.pem"}, "PEM"),
        ({"dicom_port": 0, "dicom_host": "192.0.2.1", "dicom_allow": "PACS"}, "anyone can claim a title"),
        ({"dicom_port": 0, "dicom_host": "192.0.2.1", "dicom_allow": "PACS@192.0.2.2"}, "unencrypted"),
        ({"dicom_port": 0, "send_to": "A@192.0.2.1:104"}, "allow_clear_text"),
        ({"host": "192.0.2.1", "token": "secret"}, "unencrypted"),
        ({"cert": "absent.pem"}, "PEM"),
        ({"keep_days": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        demur.serve("no-model", **{"workspace": tmp_path / "work"} | options)
    assert not (tmp_path / "work").exists()


def test_callers_and_archives_as_typed():
    settings = NodeSettings("127.0.0.1", 0, "DEMUR", [Caller.parse("PACS@10.1.0.0/16"), Caller.parse(" US 2 @::1")])
    asked = [("10.1.2.3", "PACS"), ("::1", "US 2"), ("10.2.0.1", "PACS"), ("10.1.2.3", "US 2")]
    assert [settings.admits(*own) for own in asked] == [True, True, False, False]
    assert Archive.parse("A@[::1]:104") == Archive("A", "::1", 104)


def test_a_repeated_uid_joins_no_two_patients_and_no_uid_becomes_a_path(workspace, rows, tmp_path):
    for at, patient in enumerate("ABB"):
        receive(workspace, ultrasound(tmp_path / "one.dcm", [rows.image[at]], patient), "../../escaped")
    assert [case.state.details.patient for case in workspace.cases.where("exam")] == ["A", "B"]
    assert workspace.database.column("SELECT set_aside FROM instances WHERE number IS NULL") == [
        "another version of an image that is already a case"
    ]
    assert not list(tmp_path.parent.rglob("*escaped*"))


def test_each_patient_gets_results_of_their_own_with_the_id_as_it_was_sent(workspace, rows, tmp_path):
    def send(**elements):
        file = ultrasound(
            tmp_path / "one.dcm", rows.image[:1], SOPInstanceUID="1.2.3", StudyInstanceUID="1.2", **elements
        )
        take_in(workspace, uid.SecondaryCaptureImageStorage, "1.2.3", file.read_bytes(), True)
        return [dcmread(io.BytesIO(own.content)) for own in answered(workspace)[-2:]]

    assert not send(patient="A", Modality="CT") and not workspace.cases.where("1")
    assert not send(patient="A", SeriesInstanceUID="")
    objects = [*send(patient="A"), *send(patient="SEC\\77")]
    assert [own.PatientID for own in objects] == ["A", "A", ["SEC", "77"], ["SEC", "77"]]
    assert len({own.SOPInstanceUID for own in objects}) == len({own.SeriesInstanceUID for own in objects}) == 4
    assert "more than one patient" in node_state(workspace, Live(), "", True, [])["troubles"][0]


def test_retention_deletes_pixels_and_keeps_results(workspace, rows, tmp_path):
    receive(workspace, ultrasound(tmp_path / "one.dcm", rows.image[:1]))
    kept = []
    for days, scored in ((0, False), (1, True), (0, True)):
        results = triaged(workspace) if scored else None
        workspace.expire_pixels(days)
        kept.append(len(list((workspace.folder / "images").iterdir())))
    workspace.triage.images_arrived()
    assert kept == [1, 1, 0] and triaged(workspace) == results and results[0][1] != "absent"


def test_a_new_answer_key_sends_nothing_again_and_lets_no_other_image_take_a_cases_place(workspace, rows, tmp_path):
    def send(image):
        file = ultrasound(tmp_path / "one.dcm", [image], SOPInstanceUID="1.2.3", StudyInstanceUID="1.2")
        take_in(workspace, uid.UltrasoundImageStorage, "1.2.3", file.read_bytes(), True)

    send(rows.image[0])
    outbox, case = Outbox(workspace), workspace.cases[1]
    for parcel in answered(workspace):
        outbox.sent(parcel)
    triaged(workspace)
    for table in ("results", "triaged"):
        workspace.database.write(f"UPDATE {table} SET model = ?", workspace.predictor.id)
    workspace.expire_pixels(0)
    send(rows.image[1])
    assert triaged(workspace)[-1][1] == "absent" and workspace.cases[1] == case
    assert not outbox.ready() and workspace.database.column("SELECT state FROM outbox") == ["sent", "sent"]


def test_drift_is_not_watched_without_a_certificate_in_force(workspace):
    closed = [own.closed() for own in workspace.predictor.card.certificates]
    workspace.predictor = replace(
        workspace.predictor, card=workspace.predictor.card.model_copy(update={"certificates": closed})
    )
    (verdict,) = DriftWatch(workspace).verdicts()
    assert verdict.status == "closed" and "no certificate in force" in verdict.text


def test_an_oversized_instance_and_an_idle_connection_are_cut_off(workspace, rows, tmp_path, monkeypatch):
    from pynetdicom import AE

    monkeypatch.setattr("demur.apps.dicom_node.node.INSTANCE_BYTES", 60_000)
    monkeypatch.setattr("demur.apps.dicom_node.node.IDLE_SECONDS", 2.0)
    node, caller = Node(workspace, NodeSettings("127.0.0.1", 0, "DEMUR")), AE()
    for sop_class in (uid.UltrasoundImageStorage, uid.UltrasoundMultiFrameImageStorage):
        caller.add_requested_context(sop_class, uid.ExplicitVRLittleEndian)
    sent = [ultrasound(tmp_path / f"{at}.dcm", rows.image[:frames]) for at, frames in enumerate([1, 1, 3])]
    try:
        with socket.create_connection(("127.0.0.1", node.port), 60) as idle:
            association = caller.associate("127.0.0.1", node.port)
            assert [association.send_c_store(file).get("Status") for file in sent] == [0, 0, None]
            assert idle.recv(1) in (b"", b"\x07")
        assert wait_until(lambda: node.state()["troubles"]) and node.state()["received"] == 2
    finally:
        node.stop()


def test_the_alarm_waits_for_a_block_of_patients_and_rings_for_other_images(
    workspace, like_phantoms, empty_frames, tmp_path
):
    watch, statuses, alike = DriftWatch(workspace), [], sorted(like_phantoms.parent.glob("images/*"))
    for images in (alike[:99], alike[99:100], sorted(empty_frames.iterdir())[:50]):
        for image in images:
            receive(workspace, ultrasound(tmp_path / "one.dcm", [image], image.stem))
        triaged(workspace)
        statuses.append(watch.verdicts()[0].status)
    assert statuses == ["too_few", "holds", "fails"]
    words = watch.verdicts()[0].text
    assert "Most of their frames showed no lesion" in words and "Ask whether" in words and "unfamiliarity" not in words


def test_exams_with_no_lesion_raise_no_alarm_where_the_reference_has_as_many(finder_model, new_rows, tmp_path):
    empty = sorted(write_empty_frames(tmp_path / "empty", 50, seed=7).iterdir())
    images = [own for pair in zip(new_rows.image[:50], empty, strict=True) for own in pair]
    names = [f"P{at}" for at in range(100)]
    files = [ultrasound(tmp_path / f"{name}.dcm", [image], name) for name, image in zip(names, images, strict=True)]
    labels = [own for label in new_rows.label[:50] for own in (label, "benign")]
    exams = pd.DataFrame({"image": files, "patient": names, "exam": names, "label": labels})
    site = demur.adapt(finder_model, exams, tmp_path / "site", per="exam").out / "model"
    monitored = demur.monitor(site, exams, tmp_path / "monitor", per="exam")
    assert monitored.predictions.ranked_lowest.sum() > 40 and not monitored.findings["alarm"]
    with closing(Workspace(predictor_of(demur.load(site)), tmp_path / "work")) as workspace:
        for file in files:
            receive(workspace, file)
        triaged(workspace)
        assert [own.status for own in DriftWatch(workspace).verdicts()] == ["holds", "info"]


def test_an_image_that_comes_again_after_its_pixels_were_deleted_is_stored(workspace, rows, tmp_path):
    receive(workspace, file := ultrasound(tmp_path / "a.dcm", [rows.image[0]]))
    triaged(workspace)
    workspace.expire_pixels(0)
    assert not list((workspace.folder / "images").iterdir())
    receive(workspace, file)
    assert [own.read_bytes() for own in (workspace.folder / "images").iterdir()] == [file.read_bytes()]


def test_each_context_gets_its_own_first_usable_syntax(workspace):
    node, caller = Node(workspace, NodeSettings("127.0.0.1", 0, "DEMUR")), AE()
    jpeg, explicit = uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian
    for syntaxes in ([jpeg], [explicit, jpeg], [uid.MPEG2MPML, jpeg, explicit]):
        caller.add_requested_context(uid.UltrasoundImageStorage, syntaxes)
    association = caller.associate("127.0.0.1", node.port)
    accepted = [own.transfer_syntax[0] for own in association.accepted_contexts]
    association.release()
    node.stop()
    assert accepted == [jpeg, explicit, jpeg]
