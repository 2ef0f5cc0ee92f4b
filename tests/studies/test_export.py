"""`export`: the files give the answers that `predict` gives, through the manual's own caller."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from helpers import ROOT, TINY, TINY_FINETUNE, run
from PIL import Image

import demur
from demur.data.boxes import Box
from demur.errors import DemurError, InputError, LimitError
from demur.io.images.crops import cut, log_aspect
from demur.model.engine.graph import onnx_runtime

EDGES = list(Box._fields)


def manuals_caller(file):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    names = {}
    exec(code, names)
    return names["Triage"](file)


@pytest.fixture
def boxed(like_phantoms, tmp_path):
    """Phantoms, and then a blank picture with faint noise, and an unfamiliar one."""
    table = pd.read_csv(like_phantoms)[:40]
    table = table[EDGES].assign(image=[str(like_phantoms.parent / image) for image in table.image])
    odd = {
        "blank": np.random.default_rng(0).integers(99, 102, (200, 200)),
        "odd": np.indices((200, 200))[0] // 9 % 2 * 255,
    }
    for name, picture in odd.items():
        Image.fromarray(picture.astype(np.uint8)).save(tmp_path / f"{name}.png")
        table.loc[len(table)] = [40, 50, 150, 140, str(tmp_path / f"{name}.png")]
    return table


def same_answers(model, file, cases):
    """`predict`'s table, once the manual's caller has given its tiers and reasons."""
    triage, table = manuals_caller(file), model.predict(cases)
    boxes = cases[EDGES].values.tolist() if "xmin" in cases else [None] * len(cases)
    found = [triage(Image.open(image), box) for image, box in zip(cases.image, boxes, strict=True)]
    assert found == list(zip(table.tier, table.reason, strict=True))
    return table


def edited(model, folder, edit):
    """A copy of the model, with each of its certificates changed."""
    shutil.copytree(model.path, folder)
    card = json.loads((folder / "model.json").read_text())
    for certificate in card["certificates"]:
        edit(certificate)
    (folder / "model.json").write_text(json.dumps(card))
    return demur.load(folder)


def test_boxed_blank_and_unfamiliar_cases_get_predicts_tiers(model, boxed, tmp_path):
    assert run("export", model.path, "--out", tmp_path / "model.onnx") == 0
    table = same_answers(model, tmp_path / "model.onnx", boxed)
    assert table.reason.tolist()[-2:] == ["blank", "unfamiliar"] and {"rule_out", "rule_in"} <= set(table.tier)
    content = (tmp_path / "model.onnx").read_bytes()
    assert not any(str(path).encode() in content for path in (ROOT, model.path, sys.prefix))


def test_the_two_required_inputs_give_every_output_for_a_batch(model, boxed, tmp_path):
    site_map = {"slope": 0.7, "intercept": -0.4}
    model = edited(model, tmp_path / "site", lambda own: own.update(site_map=site_map))
    session = onnx_runtime().InferenceSession(demur.export(model, tmp_path / "model.onnx").out)
    assert [own.name for own in session.get_inputs()] == ["crop", "log_aspect"]
    boxes, crop = [Box(*edges) for edges in boxed[EDGES].values], model.card.trunks[0].crop
    crops = np.stack([cut(Image.open(image), box, crop) for image, box in zip(boxed.image, boxes, strict=True)])
    members, *scores, tier, reason = session.run(
        None, {"crop": crops, "log_aspect": np.float32(list(map(log_aspect, boxes)))}
    )
    table = model.predict(boxed)
    expected = table[["member_1", "member_2", "probability", "mutual_information", "unfamiliarity"]].to_numpy()
    assert np.column_stack([members, *scores]) == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True)
    assert (tier.tolist(), reason.tolist()) == (table.tier.tolist(), table.reason.tolist())
    policy = json.loads(session.get_modelmeta().custom_metadata_map["policy"])
    assert policy["rule_in"]["threshold"] == model.card.certificate.policy.rule_in.threshold
    assert session.run(["reason"], {"crop": crops[:1], "log_aspect": np.float32([np.nan])})[0] == ["unreadable"]


@pytest.mark.parametrize(
    ("reason", "edit"),
    [
        ("no_certificate", lambda own: own.update(in_force=False)),
        ("disagreement", lambda own: own["policy"].update(max_mutual_information=1e-4)),
        ("tier_closed", lambda own: own["policy"]["rule_out"].update(threshold=None)),
    ],
)
def test_each_rule_of_a_certificate_is_in_the_file(reason, edit, model, boxed, tmp_path):
    model = edited(model, tmp_path / "edited", edit)
    result = demur.export(model, tmp_path / "model.onnx")
    assert reason in set(same_answers(model, result.out, boxed).reason)
    assert ("no certificate" in " ".join(result.summary)) == (reason == "no_certificate")


def test_whole_frames_get_predicts_tiers(finder_model, boxed, empty_frames, tmp_path):
    file = demur.export(finder_model, tmp_path / "model.onnx").out
    frames = pd.DataFrame({"image": [*boxed.image, *map(str, sorted(empty_frames.iterdir())[:10])]})
    table = same_answers(finder_model, file, frames)
    assert {"", "blank", "no_lesion_found"} <= set(table.reason)
    assert "" in set(same_answers(finder_model, file, boxed).reason)
    file.unlink()
    with pytest.raises(InputError, match=r"model\.finder\.onnx exists"):
        demur.export(finder_model, file)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1", "2", "int8-finder", "fp32", "int8-finder-adapted"])
def test_stored_models_export(name, boxed, request, tmp_path):
    stored = ROOT / "tests/formats" / name / "model"
    model = demur.load(stored if name.isdigit() else request.getfixturevalue("stored_dinov2") / name)
    file = demur.export(model, tmp_path / "model.onnx").out
    assert same_answers(model, file, boxed).probability.notna().sum() == len(boxed) - 1
    if model.card.finder:
        same_answers(model, file, boxed[["image"]])


@pytest.mark.slow
def test_a_fine_tuned_model_exports(phantoms, boxed, tmp_path):
    model = demur.load(demur.train(phantoms, tmp_path / "run", overrides=TINY_FINETUNE).out / "model")
    result = demur.export(model, tmp_path / "model.onnx")
    assert same_answers(model, result.out, boxed).reason.iloc[-2] == "blank" and result.findings["difference"] < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("dinov2_file")
def test_an_int8_model_exports_without_torch_in_either_precision(phantoms, boxed, tmp_path):
    settings = TINY | {"backbone": "dinov2-small", "weights": "", "crop.size": 56}
    folder = demur.train(phantoms, tmp_path / "run", recipe="thyroid", overrides=settings).out / "model"
    script = "import sys, demur; demur.export(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "int8.onnx"], check=True)
    assert run("export", folder, "--out", tmp_path / "fp32.onnx", "--precision", "fp32") == 0
    for precision in ("int8", "fp32"):
        table = same_answers(demur.load(folder, precision=precision), tmp_path / f"{precision}.onnx", boxed)
        assert "" in set(table.reason)
    onnx.checker.check_model(tmp_path / "fp32.onnx", full_check=True)
    assert [own.domain for own in onnx.load(tmp_path / "fp32.onnx").opset_import] == [""]
    (scan,) = (node for node in onnx.load(tmp_path / "int8.onnx").graph.node if node.op_type == "Scan")
    kinds = {own.data_type for own in onnx.helper.get_node_attr_value(scan, "body").initializer}
    assert kinds & {onnx.TensorProto.UINT8, onnx.TensorProto.INT8} == {onnx.TensorProto.UINT8}  # Signed ones overflow.


def test_a_file_that_differs_or_is_too_large_is_not_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr("demur.studies.export.log_aspect", lambda box: np.nan)
    with pytest.raises(DemurError, match="differs from the model"):
        demur.export(model, tmp_path / "model.onnx")
    monkeypatch.setattr("demur.studies.export._MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(LimitError, match="GiB of weights"):
        demur.export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
