"""Learning from slides: real ones from 36 hospitals, assembled ones with little tumour, and very large bags.

python benchmarks/slides.py OUT [tcga] [assembled] [large]
"""

import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from harness import DATA, check, demur, finish
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.data.bags import Encoder
from demur.data.case import View
from demur.data.settings import load_recipe
from demur.io.bags import read_bag
from demur.model.bags import BagReader
from demur.model.cache import Cache
from demur.model.networks import Extractor
from demur.model.pooling import TOP_TILES
from demur.model.predictor import Predictor
from demur.model.runtime import PLAIN
from demur.progress import Notices
from demur.training.trunks import store_trunks

SLIDES = "--recipe", "slides", "--force"
TILES, TUMOUR_TILES, KINDS, SIDE = 250, 5, 12, 16


def regression_on_means(files: list[Path], label: pd.Series, fold: pd.Series) -> float:
    means = np.stack([read_bag(View(file)).vectors.mean(axis=0) for file in files])
    line = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=2000))
    return roc_auc_score(
        label, cross_val_predict(line, means, label, cv=PredefinedSplit(fold), method="predict_proba")[:, 1]
    )


def tcga(out: Path) -> None:
    folder = DATA / "tcga-lung"
    run = demur(
        "train", folder / "cohort.csv", *SLIDES, "--positive", "LUSC", "--site", "hospital", "--out", out / "tcga"
    )
    for title, name, least in (("Out of fold", "predictions", 0.93), ("Hospitals left out", "site_predictions", 0.89)):
        rows = pd.read_csv(out / f"tcga/{name}.csv")
        check(f"{title}: AUROC", roc_auc_score(rows.label, rows.probability), at_least=least)
        files = [folder / image for image in rows.image]
        check("  logistic regression on the mean, same folds", regression_on_means(files, rows.label, rows.fold))
        check("  decided", np.mean(rows.tier != "review"))
        check("  sensitivity", np.mean(rows.tier[rows.label == 1] != "rule_out"))
        check("  specificity", np.mean(rows.tier[rows.label == 0] != "rule_in"))
    sites = json.loads((out / "tcga/metrics.json").read_text())["sites"]
    print("At a new hospital:", sites["pooled"]["auroc"]["new_site"], sites["targets"])
    check("Seconds", run.seconds, at_most=180)
    check("Private memory, GiB", run.peak_gib, at_most=2)


def tile_vectors(files: list[Path]) -> np.ndarray:
    """By the recipe's own trunk."""
    recipe = load_recipe("slides")
    (trunk,) = store_trunks(recipe, Cache(), Notices(quiet=True))
    extractor = Extractor(trunk.frozen(PLAIN), trunk.digest, 1, PLAIN, Cache())
    read = BagReader(Encoder(width=trunk.spec.channels), extractor, recipe.slides)
    return np.concatenate([read(View(file)).bag.vectors for file in files])


def assemble(normal: np.ndarray, tumour: np.ndarray, count: int, folder: Path, seed: int) -> Path:
    """Every other slide has tumour, in its first few tiles. Each has a few kinds of tissue, as a patient would."""
    rng, corners = np.random.default_rng(seed), np.column_stack(np.divmod(np.arange(TILES), SIDE)) * 224
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        bag = rng.choice(rng.choice(normal, KINDS), TILES)
        bag[: TUMOUR_TILES * (number % 2)] = rng.choice(tumour, TUMOUR_TILES * (number % 2))
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.update(features=bag.astype(np.float16), coords=corners)
    rows = [{"image": f"{number}.h5", "label": number % 2, "patient": f"{seed}-{number}"} for number in range(count)]
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def assembled(out: Path) -> None:
    tiles = pd.read_csv(DATA / "lc25000/lung.csv")
    vectors, is_tumour = tile_vectors([DATA / "lc25000" / own for own in tiles.image]), tiles.label == "lung_aca"
    source = pd.factorize(tiles.group)[0]
    is_test = np.random.default_rng(0).permutation(source.max() + 1)[source] % 3 == 0
    training, test = (
        assemble(vectors[side & ~is_tumour], vectors[side & is_tumour], 800, out / name, seed)
        for seed, (name, side) in enumerate({"assembled-training": ~is_test, "assembled-test": is_test}.items())
    )
    # The training slides share their few hundred tiles, so the gate would take every other tile for a strange one.
    demur("train", training, *SLIDES, "--set", "policy.familiarity_gate=false", "--out", out / "assembled")
    demur("evaluate", out / "assembled/model", test, "--out", out / "tested", "--force")
    found = json.loads((out / "tested/metrics.json").read_text())
    rates = found["triage"]["by_case"]
    check("Assembled, from other source tiles: AUROC", found["metrics"]["auroc"]["value"], at_least=0.95)
    check("  sensitivity", rates["sensitivity"]["value"], at_least=0.99)
    print(
        "  ",
        {name: rates[name]["value"] for name in ("rule_out", "rule_in", "specificity")},
        found["verdicts"]["rule_out"]["verdict"],
    )
    cases = Predictor.load(out / "assembled/model").score([View(test.parent / f"{own}.h5")] for own in range(1, 800, 2))
    top = [np.argsort(-case.tile_maps[0].log_odds)[:TOP_TILES] for case in cases]
    check("  top tiles that are tumour", np.mean(np.array(top) < TUMOUR_TILES), at_least=0.5)
    both = pd.concat(
        [pd.read_csv(own).assign(folder=own.parent, fold=at - 1) for at, own in enumerate((training, test))]
    )
    means = np.stack([read_bag(View(row.folder / row.image)).vectors.mean(axis=0) for row in both.itertuples()])
    line, learns = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=2000)), (both.fold < 0).to_numpy()
    scores = line.fit(means[learns], both.label[learns]).decision_function(means[~learns])
    check("  logistic regression on the mean", roc_auc_score(both.label[~learns], scores))


def large(out: Path) -> None:
    """Synthetic bags of 2,000 vectors of 1,024 numbers, and one of 50,000."""
    rng, folder, peaks = np.random.default_rng(0), out / "large-bags", {}
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(120):
        bag = rng.standard_normal((2000 if number else 50_000, 1024), np.float32)
        bag[:40, :16] += 3 * (number % 2)
        np.save(folder / f"{number}.npy", bag.astype(np.float16))
    for count in (30, 120):
        cohort, run = folder / f"{count}.csv", out / f"large-{count}"
        rows = [{"image": f"{own}.npy", "label": own % 2, "patient": own} for own in range(count)]
        pd.DataFrame(rows).to_csv(cohort, index=False)
        trained = demur("train", cohort, *SLIDES, "--set", "folds=2", "--out", run)
        predicted = demur("predict", run / "model", cohort, "--out", out / "large.csv", "--force")
        peaks[count] = np.array([trained.peak_gib, predicted.peak_gib])
        print(f"{count} slides: train and predict take {peaks[count].round(2)} GiB")
    check("Memory for four times the slides, as a ratio", (peaks[120] / peaks[30]).max(), at_most=1.2)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tcga, assembled, large)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
    finish()
