"""Plan the members of some partitions, run them here or on Dask, and collect their logits and embeddings."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from demur.addresses import refuse_clear_text
from demur.data.checked import CheckedCohort
from demur.data.crop import Crop, LooseCrop
from demur.data.recipe import Recipe
from demur.errors import DemurError, InputError, option
from demur.files import content_key
from demur.model.aggregators import AGGREGATORS
from demur.model.cache import Cache
from demur.model.engine import dinov2
from demur.model.networks import Extractor, FrozenTrunk, frozen_heads
from demur.model.runtime import INT8, PLAIN, Runtime
from demur.model.scoring import ScoredCase, Scorer, ViewScore, into_cases
from demur.model.specs import HeadSpec, TrunkSpec
from demur.options import ClusterOptions, TrainOptions
from demur.progress import track
from demur.stats.arrays import Bools, Floats, Ints
from demur.training.crop_table import CropTable, Look, TokenTable
from demur.training.jobs import (
    FewShotJob,
    FinetuneJob,
    HeadJob,
    Job,
    LabelledRows,
    MemberJob,
    announce,
    in_teams,
    member_of,
    run_team,
)
from demur.training.nets.backbones import find_backbone
from demur.training.nets.devices import gpu_count
from demur.training.nets.heads import step_count
from demur.training.partitions import Partition
from demur.training.results import Results
from demur.training.trunks import StoredTrunk
from demur.workers import keep_freed_memory, parallel_map, thread_count, worker_count

_LOCAL_WORKERS = 4
_CONNECT_SECONDS = 15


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


def loose_crops(recipe: Recipe, trunks: Sequence[StoredTrunk]) -> list[LooseCrop]:
    draws = recipe.heads.loose_boxes if recipe.method == "heads" else 0
    return [crop for trunk in trunks for crop in LooseCrop.of(trunk.spec.crop, draws)]


def local_runtime(recipe: Recipe, cluster: str | None) -> Runtime:
    """On another machine's cluster the recipe's device is the workers'. This one uses whatever it has."""
    return Runtime.choose(
        recipe.device if cluster in (None, "local") or recipe.device == "cpu" else "auto", recipe.precision
    )


def check_resources(recipe: Recipe, options: ClusterOptions) -> None:
    """Fail before any slow work on a device, a backbone name or an extra that is not there."""
    local_runtime(recipe, cluster := options.cluster)
    if (recipe.method == "bags" or recipe.inputs) and not isinstance(options, TrainOptions):
        raise InputError("Only train takes a recipe of slides, or one with clinical inputs.")
    if recipe.aggregator not in AGGREGATORS:
        raise InputError(f"There is no aggregator {recipe.aggregator!r}. Choose from: {', '.join(AGGREGATORS)}.")
    for backbone in recipe.backbone:
        find_backbone(backbone)
    if cluster:
        address = urlsplit(cluster if "://" in cluster else f"tcp://{cluster}")
        if cluster != "local" and address.scheme not in ("tls", "wss", "inproc"):
            refuse_clear_text(address.hostname or cluster, options.allow_clear_text, "Give a tls:// address")
        try:
            import distributed  # noqa: F401
        except ImportError:
            raise InputError(f'{option("cluster")} needs Dask. Install the extra: pip install ".[cluster]"') from None


def _digest(values: Ints) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()


def local_cluster(workers: int | None = None) -> Any:
    """Worker processes on this machine, one for each GPU if it has any. Every port is on loopback."""
    from distributed import Nanny, Scheduler, SpecCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count())))).split(",")
    places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible[: gpu_count()]]
    # Workers share the cores, so idle threads must sleep and not spin.
    places = places or [{"OMP_WAIT_POLICY": "PASSIVE"}] * (workers or min(max(worker_count(), 2), _LOCAL_WORKERS))
    threads = {"OMP_NUM_THREADS": str(thread_count()), "MKL_NUM_THREADS": str(thread_count())}
    options = loopback | {"nthreads": 1, "memory_limit": 0}
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": loopback | {"port": 0}},
        workers={
            index: {"cls": Nanny, "options": options | {"env": threads | env}} for index, env in enumerate(places)
        },
        silence_logs=logging.CRITICAL,
    )


@contextmanager
def _client(address: str) -> Iterator[Any]:
    from distributed import Client

    with ExitStack() as stack:
        target = stack.enter_context(local_cluster()) if address == "local" else address
        try:
            client = Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
        stack.enter_context(client)
        if address == "local":
            client.run(keep_freed_memory)
        yield client


def run_on_cluster(teams: Sequence[Sequence[Job]], address: str) -> Iterator[None]:
    """Yield as each team ends. The scheduler hands a lost worker's jobs to another, which resumes them."""
    from distributed import KilledWorker, as_completed

    with _client(address) as client:
        futures = [client.submit(run_team, team, pure=False) for team in teams]
        for future in as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except KilledWorker as error:
                raise DemurError(f"One job lost several workers in a row. Do they run out of memory? {error}") from None


@dataclass(frozen=True)
class Trainer:
    """Partitions number the cases as `cases` has them."""

    cases: CheckedCohort
    table: CropTable
    recipe: Recipe
    trunks: Sequence[StoredTrunk]
    cache: Cache
    cluster: str | None = None
    cropped: bool = False
    results: Results = field(default_factory=Results)

    @cached_property
    def runtime(self) -> Runtime:
        """Of the trunks. On a CPU, `auto` takes the engine where it can, which every CPU runs alike."""
        chosen = local_runtime(self.recipe, self.cluster)
        if chosen.on_cpu and self.recipe.precision == "auto" and all(dinov2.suits(own.spec) for own in self.trunks):
            return INT8 if self.recipe.heads.int8 and dinov2.int8_available() else PLAIN
        return chosen

    @cached_property
    def needs_box(self) -> bool:
        """Whether the model is one of lesions, and not of whole images."""
        return self.cropped or 2 * self.cases.cohort.boxed > len(self.cases)

    @cached_property
    def no_box(self) -> Bools:
        """Whole frames among boxed lesions. They train, but set no threshold and get no tier."""
        return ~self.cases.cohort.has_box & (self.needs_box and not self.cropped)

    @cached_property
    def _opened(self) -> dict[tuple[Path, Crop, Runtime], FrozenTrunk]:
        return {}

    def extractor(self, trunk: StoredTrunk, runtime: Runtime, views: int = 1) -> Extractor:
        """A trunk is opened once for each runtime."""
        if (key := (trunk.file, trunk.spec.crop, runtime)) not in self._opened:
            self._opened[key] = trunk.frozen(runtime)
        return Extractor(self._opened[key], trunk.digest, views, runtime, self.cache)

    @cached_property
    def _token_tables(self) -> list[TokenTable]:
        """One for each frozen trunk."""
        if self.recipe.method != "heads":
            return []
        return [self._token_table(trunk) for trunk in self.trunks]

    def _token_table(self, trunk: StoredTrunk) -> TokenTable:
        own, once = self.extractor(trunk, self.runtime, self.recipe.heads.views), self.extractor(trunk, self.runtime)
        more = [Look(once, crop) for crop in loose_crops(self.recipe, [trunk]) if crop in self.table.crops]
        return TokenTable.of(own, self.table, self.cases.row, more)

    @cached_property
    def _heads(self) -> list[HeadSpec]:
        classes, boxed = len(self.cases.classes), self.cases.cohort.boxed > 0
        return [head_spec(self.recipe, trunk.spec, classes, boxed) for trunk in self.trunks]

    def _labelled(self, cases: Ints) -> LabelledRows:
        rows, place = self.table.rows_of(self.cases.row[cases])
        return LabelledRows(rows, self.cases.class_index[cases][place])

    def _key(self, trunk: StoredTrunk, labelled: Sequence[LabelledRows], *settings: object) -> str:
        """Of what a member sees, in the order that it sees it, and not of where that lies."""
        crops = [trunk.spec.crop, *loose_crops(self.recipe, [trunk])]
        seen = [(self.table.content_of(rows, crops), _digest(classes)) for rows, classes in labelled]
        return content_key(trunk.identity, seen, self.recipe.device, self.recipe.precision, settings)

    def _job(self, part: Partition, member: int) -> MemberJob:
        recipe, index = self.recipe, member % len(self.trunks)
        trunk, head, seed = self.trunks[index], self._heads[index], recipe.seed_of(member)
        name, train = f"{part.name.capitalize()}, member {member + 1}", self._labelled(part.train)
        if recipe.method == "heads":
            tokens, steps = self._token_tables[index], step_count(recipe.heads, part.step_share * len(train.rows))
            team = [recipe.seed_of(own) for own in range(index, recipe.members, len(self.trunks))]
            depends_on = recipe.heads.model_dump(), head.model_dump(), tokens.extractor.identity, steps, team
            fold = self._key(trunk, [train], *depends_on)
            folder, aspect = self.cache.entry("members", fold, seed), self.table.aspect
            return HeadJob(name, folder, recipe, trunk, seed, train, head, tokens.records, aspect, steps, fold)
        # The first member's embeddings make the gate, so it scores every case.
        to_score = self.cases.row if member == 0 else self.cases.row[part.held_out]
        scored_rows, scored_cases = self.table.rows_of(to_score)
        stop, positive = self._labelled(part.stop), self.cases.positive_indices
        settings = recipe.model_dump(include={"finetune", "augment"})
        scored = self.table.content_of(scored_rows, [trunk.spec.crop]), _digest(scored_cases)
        key = self._key(trunk, [train, stop], settings, head.model_dump(), positive, *scored)
        folder = self.cache.entry("members", key, seed)
        return FinetuneJob(name, folder, recipe, trunk, seed, train, self.table, stop, positive, head, scored_rows)

    def jobs(self, part: Partition) -> list[MemberJob]:
        return [self._job(part, member) for member in range(self.recipe.members)]

    def few_shot_job(self, part: Partition) -> FewShotJob:
        recipe, trunk, train, stop = self.recipe, self.trunks[0], self._labelled(part.train), self._labelled(part.stop)
        rows, place = self.table.rows_of(self.cases.row)
        groups = np.full(len(self.table.aspect), -1)
        groups[rows] = self.cases.group[place]
        seed, settings = recipe.seed_of(0), recipe.model_dump(include={"few_shot", "augment"})
        key = self._key(trunk, [train, stop], settings, _digest(groups[np.append(train.rows, stop.rows)]))
        name, folder = f"{part.name.capitalize()}, member 1", self.cache.entry("members", key, seed)
        return FewShotJob(
            name, folder, recipe, trunk, seed, train, self.table, stop, self.cases.positive_indices, groups
        )

    def run(self, jobs: Sequence[Job]) -> None:
        """Do whatever of `jobs` the cache does not hold yet."""
        left = [job for job in jobs if not job.is_done()]
        elsewhere = self.cluster not in (None, "local")
        announce(len(jobs), left, self._token_tables, self.cache, None if elsewhere else self.runtime)
        if left:
            self.run_with(
                jobs, self._token_tables, "Training folds" if self.recipe.method == "heads" else "Training members"
            )

    def run_with(self, jobs: Sequence[Job], tables: Sequence[TokenTable], what: str) -> None:
        """Fill the token `tables`, and then run the jobs that read them and are not done."""
        left = [team for team in in_teams(jobs) if not all(job.is_done() for job in team)]
        self.table.fill()
        for tokens in tables:
            tokens.fill()
        finished: Iterator[None]
        if self.cluster:
            finished = run_on_cluster(left, self.cluster)
        else:
            finished = parallel_map(run_team, left) if self.recipe.method == "heads" else map(run_team, left)
        for _ in track(finished, what, len(left)):
            pass

    @cached_property
    def _frozen_embeddings(self) -> Floats:
        """They are the same in every fold, so each case's is kept from when it is first scored."""
        return np.full((len(self.cases), self.trunks[0].spec.channels), np.nan, dtype=np.float32)

    @property
    def runtimes(self) -> list[Runtime]:
        """Those that the model is certified in: its own, and fp32, which every machine can run."""
        return list(dict.fromkeys([self.runtime, Runtime(self.runtime.device, "fp32")]))

    def scorer(self, jobs: Sequence[MemberJob], runtime: Runtime) -> Scorer:
        """For trained heads."""
        trunks = self.trunks[: len(jobs)]
        extractors = [self.extractor(trunk, runtime, self.recipe.heads.views) for trunk in trunks]
        members = [member_of(job, number % len(trunks)) for number, job in enumerate(jobs)]
        heads = frozen_heads(members, [job.head_file for job in jobs])
        return Scorer(extractors, [trunk.spec.crop for trunk in trunks], heads)

    def identity(self, jobs: Sequence[MemberJob], runtime: Runtime) -> object:
        """All that these trained members' scores depend on, besides the cases."""
        return [(job.trunk.identity, job.checksums()) for job in jobs], self.recipe.heads.views, astuple(runtime)

    def _as_the_jobs_scored(self, jobs: Sequence[FinetuneJob], cases: Ints, runtime: Runtime) -> Iterator[ScoredCase]:
        rows, place = self.table.rows_of(self.cases.row[cases])
        scores = [job.scores_of(rows, runtime.precision) for job in jobs]
        logits, embeddings = np.concatenate([logits for logits, _ in scores], axis=1), scores[0][1]
        checks, views = ([own[row] for row in rows] for own in (self.table.checks, self.table.views))
        return into_cases(map(ViewScore, place, checks, views, logits, embeddings))

    def score(self, jobs: Sequence[MemberJob], cases: Ints, runtime: Runtime) -> list[ScoredCase]:
        """Cases that these members did not train on."""
        if not len(cases):
            return []
        if tuned := [job for job in jobs if isinstance(job, FinetuneJob)]:
            scored = list(self._as_the_jobs_scored(tuned, cases, runtime))
        else:
            scored = self.results.of(
                self.identity(jobs, runtime),
                [self.cases.cohort.views[case] for case in cases],
                lambda missing: self.table.score(self.scorer(jobs, runtime), self.cases.row[cases[missing]]),
            )
            if runtime == self.runtime:
                self._frozen_embeddings[cases] = [case.embeddings[0] for case in scored]
        return [case.as_given(self.needs_box, self.cropped).screened(self.recipe.expects) for case in scored]

    def embeddings(self, jobs: Sequence[MemberJob]) -> Floats:
        """Of every case, from the first member's trunk."""
        if isinstance(jobs[0], FinetuneJob):
            scored = self.score(jobs[:1], np.arange(len(self.cases)), self.runtime)
            return np.concatenate([case.embeddings for case in scored])
        self.score(jobs[:1], np.flatnonzero(np.isnan(self._frozen_embeddings[:, 0])), self.runtime)
        return self._frozen_embeddings
