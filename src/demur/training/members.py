"""Plan and run the members of some partitions, and collect their logits and embeddings."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from demur.nets.backbones import timm_name
from demur.nets.runtime import Runtime, parallel_map, thread_count
from demur.progress import track
from demur.schema.model import HeadSpec, TrunkSpec
from demur.schema.recipe import Recipe
from demur.stats.arrays import Floats, Ints
from demur.training.cache import Cache, Records
from demur.training.cluster import require_dask, run_on_cluster
from demur.training.estimate import announce
from demur.training.jobs import Job
from demur.training.material import Material
from demur.training.partitions import Partition
from demur.training.trunks import StoredTrunk, fill_tokens, token_store


def head_spec(recipe: Recipe, trunk: TrunkSpec, classes: int, boxed: bool) -> HeadSpec:
    shared = {"channels": trunk.channels, "grid": trunk.grid, "classes": classes, "passes": recipe.dropout_passes}
    if recipe.method == "finetune":
        tuned = recipe.finetune
        return HeadSpec(
            kind="pooled", hidden=tuned.hidden, se_reduction=tuned.se_reduction, dropout=tuned.dropout, **shared
        )
    heads = recipe.heads
    aspect = heads.aspect == "always" or (heads.aspect == "boxes" and boxed)
    dropout = heads.token_dropout, heads.dropout
    return HeadSpec(kind="tokens", width=heads.width, hidden=heads.hidden, dropout=dropout, aspect=aspect, **shared)


@dataclass(frozen=True)
class Trainer:
    material: Material
    recipe: Recipe
    trunks: Sequence[StoredTrunk]
    cache: Cache

    @property
    def runtime(self) -> Runtime:
        return Runtime.choose(self.recipe.device, self.recipe.precision)

    def _inputs(self, trunk: StoredTrunk) -> Records:
        if self.recipe.method == "finetune":
            return self.material.prepared.crops
        return token_store(trunk, self.material.prepared, self.recipe, self.runtime, self.cache)

    def job(self, part: Partition, member: int, few_shot: bool = False) -> Job:
        recipe, material, prepared = self.recipe, self.material, self.material.prepared
        trunk, frozen = self.trunks[member % len(self.trunks)], recipe.method == "heads"
        head = None if few_shot else head_spec(recipe, trunk.spec, len(material.classes), material.cohort.boxed > 0)
        (train, train_cases), (stop, stop_cases) = (
            prepared.view_rows(part.train),
            prepared.view_rows(part.stop[: 0 if frozen else None]),
        )
        score, groups = prepared.view_rows(part.held_out)[0], None
        if few_shot:
            groups = np.full(prepared.crops.count, -1)
            groups[train], groups[stop] = material.group[train_cases], material.group[stop_cases]
        inputs, seed, embed = self._inputs(trunk), recipe.seed_of(member), member == 0 and not frozen
        labelled = train, material.kind[train_cases], stop, material.kind[stop_cases]
        rows = [
            hashlib.sha256(array.tobytes()).hexdigest() for array in (*labelled, score, groups) if array is not None
        ]
        sections = {"heads"} if frozen else {"few_shot" if few_shot else "finetune", "augment"}
        settings = (
            recipe.model_dump(include=sections),
            head and head.model_dump(),
            not frozen and material.positive_kinds,
        )
        folder = self.cache.entry(
            "members", inputs.path.parent.name, trunk.identity, rows, settings, seed, embed, repr(self.runtime)
        )
        return Job(
            f"{part.name.capitalize()}, member {member + 1}",
            *(
                folder,
                recipe,
                trunk,
                head,
                inputs,
                prepared.aspect,
                *labelled,
                material.positive_kinds,
                score,
                embed,
                groups,
                seed,
            ),
            threads=1 if frozen else thread_count(),
        )

    def jobs(self, part: Partition) -> list[Job]:
        return [self.job(part, member) for member in range(self.recipe.members)]

    def run(self, jobs: Sequence[Job], cluster: str | None = None) -> None:
        """Do whatever of `jobs` the cache does not hold yet."""
        left = [job for job in jobs if not job.done]
        announce(jobs, self.material.prepared, self.runtime)
        if self.recipe.method == "heads":
            for trunk in self.trunks:
                fill_tokens(self._inputs(trunk), trunk, self.material.prepared, self.recipe, self.runtime)
        finished: Iterator[None]
        if cluster and left:
            finished = run_on_cluster(left, cluster)
        else:
            finished = parallel_map(Job.run, left) if self.recipe.method == "heads" else map(Job.run, left)
        for _ in track(finished, "Training members", len(left)):
            pass

    def logits(self, part: Partition, jobs: Sequence[Job]) -> Floats:
        """`(cases, members, classes)` for every case; NaN for those that the members trained on."""
        held = np.concatenate([job.output("logits") for job in jobs], axis=1).astype(float)
        logits = np.full((len(self.material), *held.shape[1:]), np.nan)
        if len(held):
            logits[part.held_out] = self.material.prepared.pool(held, part.held_out)
        return logits

    def embeddings(self, jobs: Sequence[Job], cases: Ints) -> Floats:
        """From the first member's trunk."""
        by_row = jobs[0].inputs.read()["embedding"] if jobs[0].frozen else jobs[0].output("embeddings")
        return self.material.prepared.pool(by_row[self.material.prepared.view_rows(cases)[0]], cases)


def check_resources(recipe: Recipe, cluster: str | None) -> None:
    """Fail before any slow work on a device, a backbone name or an extra that is not there."""
    Runtime.choose(recipe.device, recipe.precision)
    for backbone in recipe.backbone:
        timm_name(backbone)
    if cluster:
        require_dask()
