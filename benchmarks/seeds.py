"""How much of a result at another hospital is chance: the same model from several seeds.

    python benchmarks/seeds.py ddti     thyroid on TN5000's train split, with and without int8 and loose boxes
    python benchmarks/seeds.py egypt    breast with a finder, trained in Poland

Only the final members are trained, so the scores are uncalibrated log odds.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np
from harness import DATA
from sklearn.metrics import roc_auc_score

import demur
from demur.data.checked import training_cases
from demur.data.crop import VariedFrame
from demur.data.settings import load_recipe
from demur.model.cache import Cache
from demur.model.networks import Extractor
from demur.model.scoring import crop_piece, pieces
from demur.progress import Notices
from demur.training.crop_table import crop_cohort
from demur.training.finder import FinderTrainer, FrameSet
from demur.training.members import Trainer, loose_crops
from demur.training.partitions import Partition
from demur.training.trunks import StoredTrunk, store_frame_trunk, store_trunks

NONE = np.zeros(0, int)


@contextmanager
def trainer_of(cohort: demur.Cohort, name: str, changes: dict) -> Iterator[tuple[Trainer, Partition, StoredTrunk]]:
    recipe, cache, notices = load_recipe(name, changes), Cache(), Notices(quiet=True)
    with cache.in_use() as scratch:
        trunks, frames = store_trunks(recipe, cache, notices), store_frame_trunk(recipe, 168, cache, notices)
        crops = [trunks[0].spec.crop, *loose_crops(recipe, trunks)]
        crops += [frames.spec.crop, *VariedFrame.of(frames.spec.crop, 5)] if recipe.find_lesions else []
        checks, table = crop_cohort(cohort, crops, recipe.slides, scratch)
        cases = training_cases(cohort, checks, [], recipe.seed, False, notices)
        everyone = Partition("all", np.arange(len(cases)), NONE, NONE, NONE, 1 - 1 / recipe.folds)
        yield Trainer(cases, table, recipe, trunks, cache), everyone, frames


def ddti() -> None:
    source, target = demur.read_cohort(DATA / "tn5000", split="train"), demur.read_cohort(DATA / "ddti/cohort.csv")
    tight = {"heads.loose_boxes": 0}
    ways = {"int8, loose boxes": {"heads.loose_boxes": 2}, "int8, given boxes": tight}
    for name, changes in ways.items():
        with trainer_of(source, "thyroid", changes | {"members": 10}) as (trainer, everyone, _):
            trainer.run(jobs := trainer.jobs(everyone))
            for runtime in trainer.runtimes:
                scorer = trainer.scorer(jobs, runtime)
                views = pieces(target.views, trainer.recipe.slides)
                scored = scorer.cases(views, lambda piece, crops=scorer.crops: crop_piece(piece, crops, False))
                odds = np.array([np.diff(case.instances[0].logits)[:, 0] for case in scored])
                ill = target.cases.label.isin(["1", "malignant"])
                areas = [roc_auc_score(ill, odds[:, own].mean(axis=1)) for own in combinations(range(10), 5)]
                spread = f"{np.mean(areas):.3f}, {min(areas):.3f} to {max(areas):.3f}"
                print(f"Trained with {name}; scored in {runtime.precision}. Any five of ten seeds: {spread}")


def egypt() -> None:
    source, target = (demur.read_cohort(DATA / f"breast/{name}.csv") for name in ("poland", "egypt"))
    with trainer_of(source, "breast", {"find_lesions": True}) as (first, everyone, trunk):
        extractor = Extractor(trunk.frozen(first.runtime), trunk.digest, 1, first.runtime, first.cache)
        frames = FrameSet.of(first.cases, first.table, extractor)
        for seed in range(2):
            trainer = replace(first, recipe=first.recipe.model_copy(update={"seed": seed}))
            trainer.run(members := trainer.jobs(everyone))
            finders = FinderTrainer(trainer, trunk, frames, None)
            ((job,),) = finders.train([[everyone]])
            scorer = trainer.scorer(members, trainer.runtime)
            found = list(finders.finder(job, trainer.runtime).score(scorer, target.without_boxes().views))
            odds = [max(own.confidence * np.diff(own.logits).mean() for own in case.instances) for case in found]
            good = [
                not case.no_lesion and case.instances[0].view.box.overlap(views[0].box) >= 0.5
                for case, views in zip(found, target.views, strict=True)
            ]
            area = roc_auc_score(target.cases.label == "malignant", np.nan_to_num(odds))
            print(f"Seed {seed}: AUROC {area:.3f}, good boxes {np.mean(good):.1%}")


if __name__ == "__main__":
    {"ddti": ddti, "egypt": egypt}[sys.argv[1]]()
