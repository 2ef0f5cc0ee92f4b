"""The one-page summary, the verdicts' order, names, and the files for a journal."""

import re
import shutil

import pandas as pd
import pytest
from helpers import TWO_FOLDS, without_figures
from PIL import Image

import demur
from demur.io.sites import DESCRIPTION_LENGTH, NAME_LENGTH
from demur.report.summary import thousands

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
LONGEST = ("Wide words " * 40)[:DESCRIPTION_LENGTH]
NAME = "<b>Nodules</b> & more".ljust(NAME_LENGTH, "w")


def text_of(path):
    return " ".join(re.sub(r"<[^>]+>", " ", path.read_text().partition("<body>")[2]).split())


@pytest.fixture(scope="module")
def crowded(phantoms, tmp_path_factory):
    """Train, evaluate and adapt with all that lengthens a summary, and a test split whose labels are swapped."""
    out, table = tmp_path_factory.mktemp("crowded"), pd.read_csv(phantoms)
    table["image"] = [str(phantoms.parent / image) for image in table.image]
    table["grade"] = table.label.map({"benign": "3", "malignant": "4b"}).mask(table.index % 17 == 0, "4a")
    patient = pd.factorize(table.patient)[0]
    table["split"] = pd.Series(patient % 4 == 0).map({True: "test", False: "train"})
    held = table.split == "test"
    table.loc[held, "label"] = table.label[held].map({"benign": "malignant", "malignant": "benign"})
    sites = {f"Hospital {at} ".ljust(NAME_LENGTH, "x"): table[patient % 3 == at] for at in range(3)}
    reader = {"compare": "grade", "compare_from": "4a"}
    named = reader | {"name": NAME, "description": LONGEST}
    described = {"cohort_description": [LONGEST[:100]] * 3}
    with without_figures():
        run = demur.train(sites, out / "train", recipe="thyroid", overrides=TWO_FOLDS, keep="all", **named, **described)
        return {
            "train": run,
            "evaluate": demur.evaluate(run.out / "model", sites, out / "evaluate", **reader, **described),
            "adapt": demur.adapt(run.out / "model", table, out / "adapt", cohort_description=LONGEST, **named),
        }


def test_a_failed_test_split_comes_first_everywhere(crowded):
    run = crowded["train"]
    assert run.summary[0].startswith("The model fails on your test split.")
    assert re.search(r'class="verdict \w+">.*?<span>(.*?)\.', (run.out / "report.html").read_text())[1] == (
        "The model fails on your test split"
    )
    first = re.search(r'class="result (\w+)">(.*)', (run.out / "summary.html").read_text())
    assert first[1] == "fails" and first[2].startswith("On its own test cases, set aside beforehand, the model fails")


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_each_summary_prints_to_one_page(crowded):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]).new_page()
        for command, result in crowded.items():
            page.goto((result.out / "summary.html").as_uri())
            for paper in ("A4", "Letter"):
                assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) == 1, (command, paper)


def test_summaries_use_the_given_name_as_text_and_no_jargon(crowded):
    for result in crowded.values():
        for page in ("summary.html", "report.html"):
            html = (result.out / page).read_text()
            assert "&lt;b&gt;Nodules&lt;/b&gt; &amp; more" in html and "<b>Nodules" not in html
        assert not re.search(r"AUROC|ECE|NPV|PPV|logit|fold", text_of(result.out / "summary.html"))


def test_kept_columns_let_assess_compare(crowded, tmp_path):
    found = demur.assess(crowded["train"].out / "predictions.csv", tmp_path, compare="grade", site="site").findings
    assert found["comparisons"]["grade"]["other"]["value"] > 0.9 and len(found["sites"]["results"]) == 3


def test_the_thousand_add_up_and_keep_each_classes_shares(model):
    found = model.card.certificate.performance
    pictures = thousands(found)
    assert [own.prevalence for own in pictures] == sorted((own.prevalence for own in pictures), reverse=True)
    assert len(pictures) == 3
    for own in pictures:
        ill, well = (sum(side.fields().values()) for side in (own.positive, own.negative))
        assert ill + well == 1000 and ill == round(1000 * own.prevalence)
        assert own.positive.rule_in == pytest.approx(
            ill * found.triage.tiers.rule_in.positives / found.positives, abs=1
        )


def test_a_journal_gets_each_table_as_csv_and_figures_at_300_dpi(trained):
    captions = pd.read_csv(trained.out / "tables/captions.csv")
    assert len(captions) == (trained.out / "report.html").read_text().count("<table>")
    tiers = pd.read_csv(trained.out / "tables" / captions.file[captions.section == "Triage, out of fold"].iloc[0])
    assert tiers.Cases.sum() == trained.findings["cases"]
    assert Image.open(trained.out / "figures/reliability.png").info["dpi"] == pytest.approx((300, 300), abs=0.1)


def test_the_characteristics_are_by_site_and_outcome_and_name_no_patient(model, new_rows, tmp_path):
    table = new_rows[:120].assign(age=range(120), centre=["a", "b"] * 60, surname=["Xu", "Roe", "Poe"] * 40)
    demur.evaluate(model, table, tmp_path, site="centre")
    found = pd.read_csv(tmp_path / "tables/cohort-characteristics.csv", index_col=0)
    ages = table.age[(table.centre == "b") & (table.label == "malignant")]
    assert found.loc["Cases", "b, positive"] == str(len(ages))
    assert found.loc["age, median (quartiles)", "b, positive"].startswith(f"{ages.median():g} (")
    assert "Roe" not in (tmp_path / "report.html").read_text()


def test_a_cohort_without_patient_ids_says_so_in_the_verdict(model, new_rows, tmp_path):
    named, unnamed = (
        demur.evaluate(model, table, tmp_path / name).summary
        for name, table in (("named", new_rows[:40]), ("unnamed", new_rows[:40].drop(columns="patient")))
    )
    assert [any("independence is assumed" in line for line in own) for own in (named, unnamed)] == [False, True]
