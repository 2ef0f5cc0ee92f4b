"""The thyroid model away from its training cases: TN5000's `val` split, DDTI, and other kinds of image.

python benchmarks/new_site.py OUT
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, check, finish

import demur
from demur.data.policy import GATE_REASONS
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices
from demur.stats.drift import FALSE_ALARM_RATE, Batch
from demur.studies.monitor.report import drift_findings

TN5000, DDTI = DATA / "tn5000", DATA / "ddti" / "cohort.csv"
RNG = np.random.default_rng(0)


def alarm_rate(model: demur.Model, table: pd.DataFrame, size: int) -> float:
    """`monitor`'s own test on random batches of the predictions."""
    patient, alarms = pd.factorize(table.patient.where(table.patient != "", table.id))[0], []
    for _ in range(400):
        rows = RNG.choice(len(table), size, replace=False)
        drawn = table.iloc[rows[np.unique(patient[rows], return_index=True)[1]]]
        columns = drawn.unfamiliarity, drawn.probability, drawn.tier, drawn.reason.isin(GATE_REASONS)
        batch = Batch(*(column.to_numpy() for column in columns))
        alarms.append(drift_findings(batch, model.card.certificate.reference).alarm)
    return float(np.mean(alarms))


def unfamiliar_share(model: demur.Model, name: str) -> float:
    return float(np.mean(model.predict(DATA / name).reason == "unfamiliar"))


def small_cohort(out: Path) -> None:
    """400 cases, 30% malignant: too few for the default targets, and enough for 95% sensitivity."""
    cohort = read_cohort([TN5000], ReadOptions("train"), Notices())
    rows = [(view.path, label, *view.box) for (view,), label in zip(cohort.views, cohort.cases.label, strict=True)]
    table = pd.DataFrame(rows, columns=["image", "label", "xmin", "ymin", "xmax", "ymax"])
    chosen = [table[table.label == label].sample(count, random_state=0) for label, count in (("0", 280), ("1", 120))]
    pd.concat(chosen).to_csv(out / "small.csv", index=False)
    advice = "policy.rule_out.target=0.95"
    refused = demur.train(out / "small.csv", out / "small-default", recipe="thyroid", force=True).findings
    check("400 cases: the refusal names that target", advice in refused["closed"]["rule_out"][-1], at_least=1)
    eased = demur.train(
        out / "small.csv", out / "small-eased", recipe="thyroid", overrides=[advice], force=True
    ).findings
    check("  rule-out opens with it", eased["policy"]["rule_out"]["threshold"] is not None, at_least=1)
    check("  share ruled out", eased["triage"]["by_case"]["rule_out"]["value"])


def main(out: Path) -> None:
    demur.train(TN5000, out / "train", recipe="thyroid", split="train", force=True)
    model = demur.load(out / "train" / "model")
    val = demur.evaluate(model, TN5000, out / "val", split="val", force=True)
    frozen = demur.evaluate(model, DDTI, out / "ddti", force=True)
    adapted = demur.adapt(model, DDTI, out / "adapt", force=True)
    print("\n".join(["On val:", *val.summary, "On DDTI:", *frozen.summary, "Adapted:", *adapted.summary]))
    local, metrics = demur.load(out / "adapt" / "model"), adapted.findings["metrics"]
    check("DDTI: the frozen calibration fails", frozen.findings["calibration"]["verdict"] == "fails", at_least=1)
    check("  ECE after adapt", metrics["ece"]["value"], at_most=0.07)
    check("  Brier score", metrics["brier"]["value"], at_most=adapted.findings["calibration"]["brier_of_prevalence"])
    check(
        "  ranks changed",
        np.sum(local.predict(DDTI).probability.rank() != frozen.predictions.probability.rank()),
        at_most=0,
    )
    check("  X-rays stopped by the adapted model", unfamiliar_share(local, "chest-xray"), at_least=0.99)
    for name in ("chest-xray", "lc25000"):
        check(f"Unfamiliar, {name}", unfamiliar_share(model, name), at_least=0.99)
    check("Alarms on 50 DDTI images", alarm_rate(model, frozen.predictions, 50), at_least=0.95)
    for size in (50, 200):
        check(f"Alarms on {size} val images", alarm_rate(model, val.predictions, size), at_most=FALSE_ALARM_RATE)
    small_cohort(out)
    finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
