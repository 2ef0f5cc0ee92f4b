"""Training for exams and patients: what teaches the networks, and which scores the certificates are set on."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_FINDER, TINY_FINETUNE, TWO_FOLDS, without_figures
from PIL import Image

import demur
from demur.data.boxes import Box
from demur.errors import InputError
from demur.io.phantoms import write_empty_frames, write_exams
from demur.model.table import IMAGE_TABLE

EDGES = list(Box._fields)
FINDER = TINY_FINDER | {"folds": 2, "heads.loose_boxes": 0, "finder.epochs": 1, "finder.min_steps": 100}


@pytest.fixture(scope="module")
def exams(tmp_path_factory):
    """A patient who has an empty frame has their label on that row alone. The first has only a Doppler frame."""
    manifest = write_exams(tmp_path_factory.mktemp("exams"), 100)
    table = pd.read_csv(manifest)
    table["image"] = [str(manifest.parent / image) for image in table.image]
    table = table[(table.patient != table.patient[0]) | (table.index == 0)].reset_index(drop=True)
    flow, (left, top) = Image.open(table.image[0]).convert("RGB"), table.loc[0, EDGES[:2]].astype(int)
    flow.paste((230, 30, 20), (left + 10, top + 10, left + 28, top + 35))
    flow.paste((20, 60, 230), (left + 28, top + 10, left + 42, top + 35))
    flow.save(table.image[0])
    return table.assign(
        label=table.label.mask(table.xmin.notna() & table.patient.isin(table.patient[table.xmin.isna()]))
    )


@pytest.fixture(scope="module")
def per_patient(exams, tmp_path_factory):
    split = np.where(exams.patient.str.endswith(("1", "2")), "test", "train")
    with without_figures():
        out = tmp_path_factory.mktemp("run")
        return demur.train(exams.assign(split=split), out, recipe="thyroid", overrides=TWO_FOLDS, per="patient")


def test_only_boxed_images_teach_and_only_patients_are_certified(per_patient, exams):
    card, table = demur.load(per_patient.out / "model").card, per_patient.predictions
    trained = exams[exams.patient.isin(table.id)]
    assert {(own.scope.unit, own.scope.aggregator) for own in card.certificates} == {("patient", "weighted_lesions")}
    assert card.provenance.cases == trained.xmin.notna().sum() - 1 and len(card.provenance.images) == len(trained)
    assert table.images.tolist() == trained.groupby("patient").size().tolist() and table.reason[0] == "doppler"
    assert table.label.tolist() == (trained.groupby("patient").label.last() == "malignant").tolist()
    assert len(pd.read_csv(per_patient.out / "test_predictions.csv")) == 20 == 100 - len(table)
    images = pd.read_csv(per_patient.out / IMAGE_TABLE)
    assert images.exam.tolist() == trained.patient.tolist() and set(images.tier) == {"review"}
    assert images.groupby("exam").fold.agg(set).tolist() == [{fold} for fold in table.fold]


@pytest.mark.parametrize("settings", [TWO_FOLDS | {"protocol": "holdout", "run_folds": 1}, TINY_FINETUNE])
def test_thresholds_are_set_on_the_scores_that_predict_gives(exams, tmp_path, monkeypatch, settings):
    from demur.training import freeze

    seen = []
    keep = lambda study, *more: seen.append(study) or freeze.certificate_of(study, *more)  # noqa: E731
    monkeypatch.setattr("demur.studies.develop.scopes.certificate_of", keep)
    model = demur.load(demur.train(exams, tmp_path, recipe="thyroid", overrides=settings, per="exam").out / "model")
    final, ids = seen[0].final, seen[0].cases.cohort.cases.id
    table = model.predict(exams, per="exam").set_index("id").loc[ids[final.part.stop]]
    assert table.probability.to_numpy() == pytest.approx(final.basis.probability, abs=1e-6, nan_ok=True)
    assert table.reason.isin(["unfamiliar", "doppler"]).tolist() == final.basis.stopped.tolist()


def test_with_no_boxes_every_frame_takes_its_exams_label(exams, tmp_path):
    result = demur.train(exams.drop(columns=EDGES), tmp_path, recipe="thyroid", overrides=TWO_FOLDS, per="exam")
    card = demur.load(result.out / "model").card
    assert card.certificate.scope.cases == "exams without boxes"
    assert card.provenance.class_counts == exams.label.bfill()[1:].value_counts().to_dict()
    assert any("weak supervision" in notice for notice in result.findings["notices"])


def test_boxes_on_one_class_alone_are_refused(exams, tmp_path):
    labelled = exams.assign(label=exams.label.bfill())
    labelled.loc[labelled.xmin.notna(), "label"] = "benign"
    with pytest.raises(InputError, match="not both positive and negative"):
        demur.train(labelled, tmp_path, recipe="thyroid", overrides=TWO_FOLDS, per="patient")


@pytest.mark.slow
def test_exams_with_no_box_are_searched_and_sites_are_left_out(exams, tmp_path):
    cohort = exams.assign(label=exams.label.bfill(), site=np.where(exams.patient.str[-2] < "5", "north", "south"))
    cohort.loc[cohort.patient.str.endswith("3"), EDGES] = np.nan
    empty = write_empty_frames(tmp_path / "empty", 30, seed=9)
    result = demur.train(
        cohort, tmp_path / "run", recipe="thyroid", overrides=FINDER, per="patient", site="site", no_lesion=empty
    )
    card, found, table = demur.load(result.out / "model").card, result.findings["found_boxes"], result.predictions
    assert {own.scope.cases for own in card.certificates} == {"patients with given boxes", "patients with found boxes"}
    assert (result.findings["cases"], found["cases"], len(table)) == (90, 100, 100)
    assert set(table.box_source[table.id.str.endswith("3")]) <= {"found", "none"}
    assert found["localisation"]["boxed"]["of"] == cohort.xmin.notna().sum() - 1
    assert [site["cases"] for site in found["sites"]["results"]] == [50, 50]
    assert len(pd.read_csv(result.out / IMAGE_TABLE)) == len(cohort)


def test_reports_speak_of_patients(per_patient):
    said, summary = " ".join(per_patient.summary), (per_patient.out / "summary.html").read_text()
    assert "of 80 patients are decided" in said and "80 cases" not in said + summary
    assert "It asks of each patient" in summary and "images of 79 patients" in summary


def test_monitor_alarms_when_exams_have_more_images(per_patient, exams, tmp_path):
    empty = sorted(write_empty_frames(tmp_path / "empty", 90, seed=7).iterdir())
    batch = exams[exams.patient.isin(exams.patient.unique()[1:31])].drop(columns="label")
    more = pd.DataFrame({"image": list(map(str, empty)), "patient": batch.patient.unique().repeat(3)})
    result = demur.monitor(per_patient.out / "model", pd.concat([batch, more]), tmp_path / "out", per="patient")
    (test,) = (own for own in result.findings["tests"] if own["name"] == "images")
    assert (test["reference"], test["batch"], test["alarm"]) == (2, 5, True)
