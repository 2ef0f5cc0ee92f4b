"""`plan --per` draws whole exams or patients, and its list reads back as the same cases."""

import json
import shlex

import pandas as pd
import pytest
from helpers import run

import demur
from demur.errors import InputError
from demur.io.phantoms import write_phantoms

EDGES = ["xmin", "ymin", "xmax", "ymax"]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Each patient has two views of a left lesion, a right lesion, and a frame with no box."""
    manifest = write_phantoms(tmp_path_factory.mktemp("pool"), 120, seed=5)
    table = pd.read_csv(manifest, dtype=str)
    table.loc[table.index % 4 == 3, EDGES] = ""
    return table.assign(
        image=[str(manifest.parent / image) for image in table.image],
        patient=[f"P{row // 4}" for row in table.index],
        exam="1",
        side=["L", "L", "R", "R"] * 30,
        lesion=["a", "a", "a", ""] * 30,
        spacing="0.1",
        ward="3B",
    )


@pytest.mark.parametrize(("per", "images"), [("exam", 2), ("patient", 4)])
def test_a_label_on_one_row_certifies_from_the_list(model, pool, per, images, tmp_path):
    planned = demur.plan(model, pool.drop(columns="label"), tmp_path / "plan", labels=20, per=per, keep="all")
    listed = pd.read_csv(planned.out / "to-label.csv")
    assert listed.groupby(per).size().tolist() == [images] * 20 and set(listed.patient) <= set(pool.patient)
    assert set(listed.spacing_x) == {0.1} and set(listed.drop_duplicates(per).ward) == {"3B"}
    listed["label"] = listed.drop_duplicates(per, keep="last").assign(label=["benign", "malignant"] * 10).label
    listed.sample(frac=1, random_state=0).to_csv(planned.out / "to-label.csv", index=False, sep=";", decimal=",")

    with pytest.raises(InputError, match=f"Run: demur adapt .* --per {per}") as refusal:
        demur.adapt(model, planned.out / "to-label.csv", tmp_path / "plan-adapted", plan=planned.out)
    words = shlex.split(planned.findings["adapt_command"])
    assert shlex.split(str(refusal.value).partition("Run: ")[2]) == words
    assert run(*words[1:]) == 0
    found = json.loads((tmp_path / "plan-adapted/metrics.json").read_text())
    assert (found["cases"], found["missing"]) == (20, 0)
    assert found["next_steps"] and all(f"--per {per}" in step["command"] for step in found["next_steps"])
    assert demur.load(tmp_path / "plan-adapted/model").card.certificate.scope.unit == per

    listed.drop(index=0).to_csv(planned.out / "to-label.csv", index=False)
    with pytest.raises(InputError, match="lost or changed an image"):
        demur.adapt(model, planned.out / "to-label.csv", tmp_path / "short", plan=planned.out, per=per)
