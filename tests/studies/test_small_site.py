"""`plan`, `adapt --plan`, `policy.kind=expected`, `evaluate --sequential` and the next step, as a site uses them."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import run

import demur
from demur.errors import InputError
from demur.io.phantoms import write_phantoms

STRICT = {"policy.rule_out.target": 0.97, "policy.rule_out.ceiling": 0.2}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    manifest = write_phantoms(tmp_path_factory.mktemp("pool"), 900, seed=11)
    table = pd.read_csv(manifest)
    return table.assign(image=[str(manifest.parent / image) for image in table.image])


@pytest.fixture(scope="module")
def planned(model, pool, tmp_path_factory):
    unlabelled = pool.drop(columns="label").assign(probability=0.5, ward="3B")
    return demur.plan(model, unlabelled, tmp_path_factory.mktemp("plan"), labels=100, overrides=STRICT, keep="all")


@pytest.fixture
def labelled(planned, pool):
    table = pd.read_csv(planned.out / "to-label.csv")
    labels = table.patient.map(pool.set_index("patient").label)
    return table.assign(label=labels, image=[str(planned.out / image) for image in table.image])


def adapt(model, table, planned, out, **options):
    return demur.adapt(model, table, out, plan=planned.out / "plan.json", **options)


def test_the_list_is_in_random_order_and_shows_no_score(model, planned):
    table = pd.read_csv(planned.out / "to-label.csv")
    assert len(table) == table.patient.nunique() == 100 and table.label.isna().all() and set(table.ward) == {"3B"}
    assert "probability" not in table and not (planned.out / "predictions.csv").exists()
    scores = model.predict(planned.out / "to-label.csv").probability
    assert abs(scores.corr(pd.Series(range(100)), method="spearman")) < 0.3
    assert planned.findings["forecast"]["chosen"] and (planned.out / "figures/budgets.png").is_file()


def test_the_command_that_plan_prints_certifies_what_a_random_sample_cannot(model, planned, pool, labelled, tmp_path):
    folder = shutil.copytree(planned.out, tmp_path / "my plan")
    labelled.sample(frac=1, random_state=0).to_csv(folder / "to-label.csv", index=False, sep=";")
    assert planned.findings["command"] == "plan"
    words = shlex.split(planned.findings["adapt_command"])[1:-1]
    assert run(*(word.replace(str(planned.out), str(folder)) for word in words), tmp_path / "site") == 0
    site = demur.load(tmp_path / "site/model")
    assert site.card.certificate.policy.evidence == "exact" and site.card.certificate.policy.rule_out.is_open
    tiers = site.predict(pool)
    assert np.mean(tiers.tier[tiers.label == 1] != "rule_out") >= 0.97 and np.mean(tiers.tier == "rule_out") > 0.05
    found = json.loads((tmp_path / "site/metrics.json").read_text())["estimated"]
    weighted = pd.read_csv(tmp_path / "site/predictions.csv")
    assert found["prevalence"] == pytest.approx(np.average(weighted.label, weights=weighted.weight))
    assert np.average(weighted.probability, weights=weighted.weight) == pytest.approx(found["prevalence"], abs=1e-3)
    assert not demur.monitor(site, pool[:200], tmp_path / "drift").alarm
    assert "rule_out" in demur.adapt(model, pool[:100], tmp_path / "random", overrides=STRICT).findings["closed"]
    with pytest.raises(InputError, match="has labels in it"):
        demur.plan(model, pool, folder, labels=100, force=True)


def test_missing_labels_count_against_the_tier_whether_emptied_or_deleted(model, planned, labelled, tmp_path):
    lowest = model.predict(labelled).probability.nsmallest(12).index
    emptied = adapt(model, labelled.assign(label=labelled.label.drop(lowest)), planned, tmp_path / "emptied")
    deleted = adapt(model, labelled.drop(lowest), planned, tmp_path / "deleted")
    assert emptied.findings["policy"] == deleted.findings["policy"] and emptied.findings["missing"] == 12
    assert emptied.findings["policy"]["rule_out"]["threshold"] is None
    assert "get the 12 missing labels" in emptied.findings["next_steps"][0]["text"]


def test_a_chosen_sample_is_refused_without_its_plan(model, labelled, tmp_path):
    commands = [
        lambda table: demur.adapt(model, table, tmp_path),
        lambda table: demur.evaluate(model, table, tmp_path),
        lambda table: demur.monitor(model, table, tmp_path),
        lambda table: demur.train(table, tmp_path),
    ]
    for command in commands:
        for table in (labelled.drop(columns="plan"), labelled.drop(columns="id")):
            with pytest.raises(InputError, match="no fair sample"):
                command(table)
    with pytest.raises(InputError, match="no fair sample"):
        demur.assess(model.predict(labelled), tmp_path)


def test_a_changed_sample_plan_model_or_target_gives_no_false_bound(model, planned, pool, labelled, tmp_path):
    stranger = pool[~pool.patient.isin(labelled.patient)][:1]
    changes = {
        "not in the plan": pd.concat([labelled[1:], stranger]),
        "image or box has changed": labelled.assign(xmin=labelled.xmin + (labelled.index == 3)),
        "more than once": pd.concat([labelled, labelled[:1]]),
        "another row's patient": labelled.assign(patient=labelled.patient[::-1].to_numpy()),
        "patient or source_id": labelled.assign(source_id=labelled.source_id[::-1].to_numpy()),
        "another row's image": labelled.assign(id=labelled.id[::-1].to_numpy()),
    }
    for message, table in changes.items():
        with pytest.raises(InputError, match=message):
            adapt(model, table, planned, tmp_path / "out")
    edited = json.loads((planned.out / "plan.json").read_text())
    edited["settings"]["rule_out"]["target"] = 0.9
    (tmp_path / "plan.json").write_text(json.dumps(edited))
    with pytest.raises(InputError, match="has been edited"):
        demur.adapt(model, labelled, tmp_path / "out", plan=tmp_path / "plan.json")
    with pytest.raises(InputError, match="only the targets"):
        adapt(model, labelled, planned, tmp_path / "out", overrides={"policy.kind": "expected"})
    rung = adapt(model, labelled, planned, tmp_path / "rung", overrides={"policy.rule_out.target": 0.9}).findings
    assert rung["policy"]["evidence"] == "exact" and rung["policy"]["rule_out"]["threshold"]
    eased = adapt(model, labelled, planned, tmp_path / "eased", overrides={"policy.rule_out.target": 0.92})
    assert eased.findings["policy"]["evidence"] == "unverified"
    with pytest.raises(InputError, match="can certify no other"):
        adapt(eased.out / "model", labelled, planned, tmp_path / "out")


def test_a_model_that_decides_nothing_says_so_first_and_its_next_step_runs(model, pool, tmp_path):
    pool[:80].rename(columns={"label": "path result"}).to_csv(tmp_path / "it's few.csv", index=False)
    result = demur.adapt(
        model,
        tmp_path / "it's few.csv",
        tmp_path / "site",
        overrides={"policy.rule_out.target": 0.99, "policy.rule_in.target": 0.99},
        columns={"label": "path result"},
    )
    assert result.summary[0].startswith("The new model decides nothing") and "Its parent decided" in result.summary[0]
    step = result.findings["next_steps"][0]
    assert any(own["text"].endswith(step["command"]) for own in result.findings["conclusions"][:5])
    assert run(*shlex.split(step["command"])[1:]) == 0
    found = json.loads((tmp_path / "site-next/metrics.json").read_text())
    assert found["triage"]["by_case"]["decided"]["value"] == pytest.approx(step["decided"]) and step["decided"] > 0.4
    assert found["policy"]["evidence"] == "expected"
    bound = f"{np.floor(1000 * found['policy']['rule_out']['lower_bound']['value']) / 10:.1f}%"
    assert bound in (tmp_path / "site-next/report.html").read_text()
    assert "met only on average" in (tmp_path / "site-next/summary.html").read_text()
    assert "on average" in demur.load(tmp_path / "site-next/model")._repr_html_()


def test_a_pilot_waits_holds_and_is_not_fooled_by_awaited_labels(model, pool, tmp_path):
    def look(table, name):
        return demur.evaluate(model, table, tmp_path / name, sequential=True)

    early, late = look(pool[:20], "early"), look(pool[:700], "late")
    assert early.findings["verdicts"]["rule_in"]["verdict"] == "too_few"
    assert early.findings["sequential"]["targets"]["rule_in"]["more_patients"] > 0
    assert late.findings["verdicts"]["rule_in"]["verdict"] == "holds"
    ruled_in = (late.predictions.tier == "rule_in").to_numpy()
    waiting = look(pool[:700].assign(label=pool.label[:700].mask(ruled_in & (np.arange(700) % 3 == 0))), "waiting")
    target = waiting.findings["sequential"]["targets"]["rule_in"]
    assert (target["verdict"], target["waits_on_labels"]) == ("too_few", True)
    assert (
        waiting.findings["sequential"]["awaited"] == target["awaited_in_tier"] == waiting.predictions.label.isna().sum()
    )
    assert waiting.findings["calibration"]["verdict"] == "too_few"
    assert waiting.findings["sequential"]["decided"] == pytest.approx(np.mean(late.predictions.tier != "review"))


def test_a_word_for_an_awaited_label_never_counts_as_negative(model, planned, pool, labelled, tmp_path):
    def pending(table):
        return table.assign(label=table.label.astype(str).mask(np.arange(len(table)) < 5, "pending"))

    with pytest.raises(InputError, match=r"label_map={'pending': 'NA'}"):
        demur.evaluate(model, pending(pool[:40]), tmp_path / "out", sequential=True, positive="1")
    with pytest.raises(InputError, match=r"label_map={'pending': 'NA'}"):
        adapt(model, pending(labelled), planned, tmp_path / "out", positive="1")
    assert (
        adapt(model, pending(labelled), planned, tmp_path / "out", label_map={"pending": "NA"}).findings["missing"] == 5
    )


def test_a_random_plans_cases_are_unverified_without_the_plan(model, pool, tmp_path):
    drawn = pool[:100].assign(id=[f"random-0123abcd-{number:04}" for number in range(1, 101)])
    assert demur.adapt(model, drawn, tmp_path / "site").findings["policy"]["evidence"] == "unverified"
    assessed = demur.assess(model.predict(drawn), tmp_path / "scores", independent=True)
    assert assessed.findings["policy"]["evidence"] == "unverified"


def filled_in(folder, pool):
    table = pd.read_csv(folder / "to-label.csv")
    labels = table.patient.map(pool.set_index("patient").label)
    return table.assign(label=labels, image=[str(folder / image) for image in table.image])


def test_a_further_round_keeps_every_label_and_loses_no_tier(model, planned, pool, labelled, tmp_path):
    so_far = {"after": planned.out, "labelled": labelled.assign(label_source="biopsy"), "labels": 80}
    more = demur.plan(model, pool.drop(columns="label")[::-1], tmp_path / "round", **so_far)
    table = pd.read_csv(more.out / "to-label.csv")
    assert table.patient.nunique() == 180 and table.label[:100].tolist() == labelled.label.tolist()
    assert table.label[100:].isna().all() and set(table.label_source[:100]) == {"biopsy"}
    assert more.summary[0].startswith("Going on is")
    first = adapt(model, labelled, planned, tmp_path / "first").findings
    for name, rows in (("whole", filled_in(more.out, pool)), ("abandoned", more.out / "to-label.csv")):
        second = adapt(model, rows, more, tmp_path / name).findings
        assert second["policy"]["evidence"] == "exact" and second["policy"]["rule_out"]["confidence"] == 0.95
        assert all(second["estimated"][tier] >= first["estimated"][tier] for tier in ("rule_out", "rule_in"))
    with pytest.raises(InputError, match="not the pool that the plan was drawn from"):
        demur.plan(model, pool[1:800], tmp_path / "other", **so_far)
    with pytest.raises(InputError, match="keeps the plan's targets"):
        demur.plan(model, pool, tmp_path / "other", overrides=STRICT, **so_far)


def test_a_near_miss_shows_a_weaker_tier_that_opens_only_when_asked(model, pool, tmp_path):
    strict = STRICT | {"policy.rule_out.target": 0.98}
    drawn = demur.plan(model, pool[:300].drop(columns="label"), tmp_path / "other", labels=200, overrides=strict)
    assert [way["certified"] for way in drawn.findings["ways"]] == [True, False, True]
    assert [row["goals"]["rule_out"][:3] for row in drawn.findings["targets"][:2]] == ["95%", "90%"]
    filled_in(drawn.out, pool).to_csv(tmp_path / "filled.csv", index=False)
    missed = adapt(model, tmp_path / "filled.csv", drawn, tmp_path / "site").findings
    step = missed["next_steps"][0]
    assert missed["policy"]["rule_out"]["threshold"] is None and "will do, these labels certify it" in step["text"]
    assert run(*shlex.split(step["command"])[1:]) == 0
    eased = json.loads((tmp_path / "site-next/metrics.json").read_text())
    assert eased["policy"]["evidence"] == "exact" and eased["estimated"]["decided"] == pytest.approx(step["decided"])


@pytest.mark.parametrize("per", ["image", "patient"])
def test_known_positives_and_a_pool_certify_rule_out_alone(model, pool, tmp_path, per):
    is_positive = pool.label == "malignant"
    listed, unlabelled = pool[:300][is_positive[:300]].drop(columns="label"), pool[300:].drop(columns="label")
    options = {"known_positives": listed, "per": per, "overrides": {"policy.rule_out.ceiling": 0.3}}
    site = demur.adapt(model, unlabelled, tmp_path / "site", max_prevalence=0.6, **options)
    certificate = demur.load(site.out / "model").card.certificate
    assert certificate.policy.rule_out.is_open and not certificate.policy.rule_in.is_open
    assert certificate.site_map is None and certificate.policy.evidence == "exact" and certificate.scope.unit == per
    tier = demur.load(site.out / "model").predict(pool[300:], per=per).tier.to_numpy()
    assert np.mean(tier[is_positive[300:]] != "rule_out") >= 0.9
    assert np.mean(tier == "rule_out") == pytest.approx(site.findings["ruled_out"], abs=0.01)
    assert "prevalence of at most 60%" in (site.out / "summary.html").read_text()
    with pytest.raises(InputError, match="needs the highest share of the pool"):
        demur.adapt(model, unlabelled, tmp_path / "out", **options)
    with pytest.raises(InputError, match="is too low"):
        demur.adapt(model, pool[:300].drop(columns="label"), tmp_path / "out", max_prevalence=0.15, **options)
    with pytest.raises(InputError, match="have a negative label"):
        demur.adapt(model, unlabelled[:40], tmp_path / "out", known_positives=pool[:20], max_prevalence=0.6)
