"""Finding lesions: the TN5000 study with no boxes given, its cost, and what the model does away from home.

    python benchmarks/finder.py OUT [thyroid] [speed] [elsewhere] [breast]

With no part named, it runs them all. `speed` and `elsewhere` use the model that `thyroid` leaves in OUT.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import DATA, check, cold_and_cached, convnext_epoch_seconds, demur, finish, paper_images_per_second

import demur as api
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices

FINDS = "--set", "find_lesions=true", "--force"


def figures(title: str, found: dict[str, Any], least: dict[str, float]) -> None:
    check(f"{title}: AUROC", found["metrics"]["auroc"]["value"], at_least=least.get("auroc"))
    for name in ("decided", "sensitivity", "specificity", "ppv"):
        if (value := found["triage"]["by_case"][name]["value"]) is not None:
            check(f"{title}: {name}", value, at_least=least.get(name))


def boxes(title: str, found: dict[str, Any], least: dict[str, float]) -> None:
    for name, own in found.items():
        check(f"{title}: {name}", own["value"], at_least=least.get(name))


def thyroid(out: Path) -> None:
    run = cold_and_cached(out / "thyroid", DATA / "tn5000", "--recipe", "thyroid", *FINDS)
    study = json.loads((out / "thyroid/metrics.json").read_text())
    check("Study / ConvNeXt-Tiny epoch", run.seconds / convnext_epoch_seconds(study["cases"]), at_most=0.4)
    figures("Given boxes", study, {"auroc": 0.945 - 0.003})
    least = {"auroc": 0.94, "decided": 0.7, "sensitivity": 0.99, "ppv": 0.95}
    figures("Found boxes", study["found_boxes"], least)
    boxes("Found boxes", study["found_boxes"]["localisation"], {"overlapping": 0.9})


def speed(out: Path) -> None:
    cohort = read_cohort([DATA / "tn5000"], ReadOptions(), Notices(quiet=True))
    pd.DataFrame({"image": [views[0].path for views in cohort.views[:1000]]}).to_csv(out / "frames.csv", index=False)
    rate = (
        1000
        / demur("predict", out / "thyroid/model", out / "frames.csv", "--out", out / "found.csv", "--force").seconds
    )
    check("Finding and triaging, start-up included, images/s", rate)
    check("  times the paper's ensemble", rate / paper_images_per_second(), at_least=14)


def elsewhere(out: Path) -> None:
    model = api.load(out / "thyroid/model")
    for kind in ("given", "found"):
        tested = api.evaluate(
            model, DATA / "ddti/cohort.csv", out / f"ddti-{kind}", find=kind == "found", robustness=True, force=True
        )
        figures(f"DDTI, {kind} boxes", tested.findings, {})
        for row in tested.findings["robustness"]:
            print(
                "  ", {name: row[name] for name in ("change", "auroc", "tiers_changed", "probability_shift", "located")}
            )
    for name in ("chest-xray", "lc25000"):
        files = sorted(path for path in (DATA / name).rglob("*") if path.suffix in (".png", ".jpg", ".jpeg"))
        answers = model.predict(files[:: len(files) // 200])
        check(f"{name}: unfamiliar", np.mean(answers.reason == "unfamiliar"), at_least=1)
        check(f"{name}: sent to review", np.mean(answers.tier == "review"), at_least=1)


def breast(out: Path) -> None:
    study = DATA / "breast/egypt.csv", DATA / "breast/poland.csv", "--recipe", "breast"
    with tempfile.TemporaryDirectory() as cache:
        plain = demur("train", *study, "--cache", cache, "--out", out / "breast-given", "--force")
    run = cold_and_cached(out / "breast", *study, *FINDS, "--no-lesion", DATA / "breast/no-lesion")
    check("Times the study without a finder", run.seconds / plain.seconds, at_most=4)
    found = json.loads((out / "breast/metrics.json").read_text())["found_boxes"]
    figures("Breast, out of fold", found, {})
    boxes("Breast, out of fold", found["localisation"], {"boxed": 0.85})
    check("Empty frames that get a box", found["empty_frames"]["boxed"]["value"], at_most=0.1)
    check("Empty frames ruled in", found["empty_frames"]["ruled_in"]["value"], at_most=0.03)
    for site in found["sites"]["results"]:
        figures(f"{site['name']}, left out", site, {})
        placed = found["localisation_by_site"][site["name"]]
        check("  lesions with a good box", placed["overlapping"]["count"] / placed["boxed"]["of"], at_least=0.7)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (thyroid, speed, elsewhere, breast)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
    finish()
