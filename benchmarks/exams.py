"""An exam's score against its rivals, on exams that are assembled from out-of-fold breast frames, and a cine's cost.

    python benchmarks/exams.py OUT [scores] [cine]

`cine` uses the model that `scores` leaves in OUT.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import pandas as pd
from harness import DATA, check, demur, finish
from PIL import Image
from sklearn.metrics import roc_auc_score

import demur as api
from demur.model.aggregators import AGGREGATORS, FOR_EXAMS, Aggregate, Aggregator
from demur.model.exams import joined_case
from demur.model.scoring import ScoredCase
from demur.training.crossval import Fitted
from demur.training.finder import FinderTrainer

EXAMS_PER_FOLD, MOST_VIEWS, MOST_EMPTY, CINE_FRAMES = 1000, 6, 12, 300


def mean_of_top(count: int | None) -> Aggregator:
    def aggregate(logits, lesion, confidence, risk):
        top = np.argsort(-risk(logits))[:count]
        return Aggregate(logits[top].mean(axis=0), int(top[0]))

    return aggregate


RIVALS = {"mean": mean_of_top(None), "maximum": mean_of_top(1), "top 2": mean_of_top(2), "top 3": mean_of_top(3)}


def out_of_fold(out: Path) -> list[tuple[Fitted, dict[str, list[ScoredCase]]]]:
    """Train on Egypt, and keep each fold with the frames that it held out: benign, malignant and empty."""
    folds, decide_empty_frames = [], FinderTrainer.decide_empty_frames

    def keep(self, study, jobs):
        for number, fold in enumerate(study.folds):
            empty = self.empty.cases.cohort.take(self.empty_fold == number)
            frames = {"empty": self._score(jobs[number], fold.jobs, empty, self.trainer.runtime)}
            for name, is_positive in (("benign", False), ("malignant", True)):
                frames[name] = [fold.scores[case] for case in fold.part.test if study.cases.label[case] == is_positive]
            folds.append((fold, frames))
        return decide_empty_frames(self, study, jobs)

    with patch.object(FinderTrainer, "decide_empty_frames", keep):
        settings, breast = {"find_lesions": True, "folds": 3}, DATA / "breast"
        api.train(
            breast / "egypt.csv", out, recipe="breast", overrides=settings, no_lesion=breast / "no-lesion", force=True
        )
    return folds


def assembled(frames: dict[str, list[ScoredCase]], mix: str, has_cancer: bool, rng: np.random.Generator) -> list:
    """The data has one view of each lesion, so frames of one class stand in for the views of one lesion."""
    views = rng.integers(1 if mix == "one lesion" else 2, MOST_VIEWS + 1)
    malignant = (views if mix == "one lesion" else 1) * has_cancer
    counts = {"malignant": malignant, "benign": views - malignant, "empty": rng.integers(MOST_EMPTY + 1)}
    return [frames[name][at] for name, count in counts.items() for at in rng.permutation(len(frames[name]))[:count]]


def probabilities(fold: Fitted, exams: Sequence[ScoredCase], aggregator: str) -> np.ndarray:
    calibration = fold.decider.calibration
    calibration = replace(calibration, scope=calibration.scope.model_copy(update={"aggregator": aggregator}))
    return calibration.members(calibration.logits(exams)).mean(axis=1)


def scores(out: Path) -> None:
    folds, rng, has_cancer = out_of_fold(out), np.random.default_rng(0), np.arange(EXAMS_PER_FOLD) % 2 == 1
    AGGREGATORS.update(RIVALS)
    for mix in ("one lesion", "many lesions"):
        aurocs = {name: [] for name in (FOR_EXAMS, *RIVALS)}
        for fold, frames in folds:
            frames = {name: [frame for frame in own if not frame.objection] for name, own in frames.items()}
            parts = (assembled(frames, mix, label, rng) for label in has_cancer)
            exams = [joined_case(own, "exam", fold.distance.familiarity) for own in parts]
            for name, found in aurocs.items():
                found.append(roc_auc_score(has_cancer, probabilities(fold, exams, name)))
        best = max(np.mean(aurocs[name]) for name in RIVALS)
        for name, found in aurocs.items():
            check(f"Assembled, {mix}: {name}", np.mean(found), at_least=best - 0.01 if name == FOR_EXAMS else None)


def cine(out: Path) -> None:
    """A synthetic sweep: ten real frames of one exam, each fading into the next, with fresh speckle."""
    table, rng = (
        pd.read_csv(DATA / "breast/exams.csv").query("patient == 'E1' and doppler == 'no'"),
        np.random.default_rng(0),
    )
    keys = [
        np.asarray(Image.open(DATA / "breast" / name).convert("L").resize((640, 480)), float)
        for name in table.image[:10]
    ]
    with tempfile.TemporaryDirectory() as name:
        stills, clip = Path(name, "stills"), Path(name, "sweep.mp4")
        stills.mkdir()
        with av.open(clip, "w") as file:
            stream = file.add_stream("mpeg4", 30, width=640, height=480, bit_rate=8_000_000)
            for number, place in enumerate(np.linspace(0, len(keys) - 1, CINE_FRAMES, endpoint=False)):
                blend = (1 - place % 1) * keys[int(place)] + place % 1 * keys[int(place) + 1]
                picture = Image.fromarray((blend * rng.normal(1, 0.1, blend.shape)).clip(0, 255).astype(np.uint8))
                picture.save(stills / f"{number}.jpg", quality=90)
                file.mux(stream.encode(av.VideoFrame.from_image(picture)))
            file.mux(stream.encode())
        runs = [demur("predict", out / "model", own, "--out", Path(name, "p.csv"), "--force") for own in (clip, stills)]
    check("A cine's time over that of its frames as stills", runs[0].seconds / runs[1].seconds, at_most=0.25)
    check("A cine's peak memory over that of the stills", runs[0].peak_gib / runs[1].peak_gib)


if __name__ == "__main__":
    for part in sys.argv[2:] or ("scores", "cine"):
        {"scores": scores, "cine": cine}[part](Path(sys.argv[1]))
    finish()
