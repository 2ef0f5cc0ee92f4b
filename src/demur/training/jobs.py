"""One member of one fold as a job that reads and writes only the cache, and what jobs will cost."""

import json
import shutil
import timeit
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import safetensors.numpy
import torch

from demur.data.recipe import Recipe
from demur.errors import InputError, option
from demur.files import file_digest, write_atomic
from demur.model.cache import Cache, claimed, read_sealed, write_sealed
from demur.model.networks import Extractor, frozen_heads, frozen_trunk
from demur.model.runtime import Runtime
from demur.model.scoring import batched
from demur.model.specs import HeadSpec, Member
from demur.progress import duration, say
from demur.stats.arrays import Floats, Ints
from demur.training.crop_table import CropTable, Records, TokenTable
from demur.training.nets.devices import autocast, exact_arithmetic, training_runtime
from demur.training.nets.few_shot import train_prototypical
from demur.training.nets.finetune import NetworkRun, finetune, seeded
from demur.training.nets.heads import Examples, History, TokenHead, TokenReader, Trained, fit_heads, logits_together
from demur.training.nets.trunk import Trunk
from demur.training.nets.weights import between_exports, save_graph, save_tensors
from demur.training.trunks import StoredTrunk
from demur.workers import one_thread, parallel_map, worker_count

_RECEIPT = "done"

_OVERHEAD = 1.25
"""What the timed step leaves out: fetching rows, augmentation, the optimiser and validation."""

_WORTH_TIMING = 50_000
"""Below so many images shown to a head, the work is over before an estimate is of use."""
_CHECKPOINT_COPIES = 8
"""Weights, best weights and two Adam moments, in the old checkpoint and in the one replacing it."""


class LabelledRows(NamedTuple):
    """Rows of the crop table, with their classes. A job is given no other label."""

    rows: Ints
    classes: Ints


@dataclass(frozen=True)
class Job(ABC):
    name: str
    folder: Path
    recipe: Recipe
    trunk: StoredTrunk
    seed: int
    train: LabelledRows

    @property
    @abstractmethod
    def input_file(self) -> Path: ...

    @property
    def team(self) -> object:
        """Jobs that share this are trained together."""
        return self.folder

    @abstractmethod
    def _train(self, team: Sequence[Self], runtime: Runtime) -> list[Trained]:
        """A network for each job of its team, which for most kinds of job is itself alone."""

    def _save(self, trained: Trained) -> None:
        for network, file in ((trained.head, self.head_file), (trained.trunk, self.trunk_file)):
            if network is not None:
                save_tensors(network.state_dict(), file)
                save_graph(network, file, self.trunk.cache, self.trunk.notices)

    @property
    def head_file(self) -> Path:
        return self.folder / "head.safetensors"

    @property
    def trunk_file(self) -> Path:
        return self.folder / "trunk.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / "checkpoint"

    def checksums(self) -> dict[str, str]:
        results = [*self.folder.glob("[!.]*.safetensors"), *self.folder.glob("[!.]*.onnx")]
        return {file.name: file_digest(file) for file in results}

    def is_done(self) -> bool:
        """Whether it has finished, and its files are still as it left them."""
        receipt = read_sealed(self.folder / _RECEIPT)
        return receipt is not None and json.loads(bytes(receipt))["checksums"] == self.checksums()

    @property
    def history(self) -> History:
        history: History = json.loads(bytes(read_sealed(self.folder / _RECEIPT) or b""))["history"]
        return history

    def _finish(self, trained: Trained) -> None:
        self._save(trained)
        receipt = {"history": trained.history, "checksums": self.checksums()}
        write_sealed(self.folder / _RECEIPT, json.dumps(receipt).encode())
        self.checkpoint_file.unlink(missing_ok=True)


def in_teams(jobs: Sequence[Job]) -> list[list[Job]]:
    teams = defaultdict(list)
    for job in jobs:
        teams[job.team].append(job)
    return list(teams.values())


def run_team(team: Sequence[Job]) -> None:
    """Train the jobs, unless all are done, on the device that the recipe picks on this machine."""
    first = team[0]
    if not first.input_file.exists():
        raise InputError(
            f"A worker can't see {first.input_file}. Give {option('cache')} a folder that all machines share."
        )
    with ExitStack() as stack:
        for job in team:
            stack.enter_context(claimed(job.folder))
        if not (left := [job.folder for job in team if not job.is_done()]):
            return
        for scrap in [scrap for folder in left for scrap in folder.glob(".*")]:
            scrap.unlink()
        stack.enter_context(between_exports())
        with exact_arithmetic(runtime := training_runtime(first.recipe.device, first.recipe.precision)):
            networks = first._train(team, runtime)
        for job, trained in zip(team, networks, strict=True):
            if job.folder in left:
                job._finish(trained)


@dataclass(frozen=True)
class HeadJob(Job):
    """A light head on a frozen trunk's tokens. `fold` names all that it and its team learn from."""

    head: HeadSpec
    tokens: Records
    aspect: Floats
    steps: int
    fold: str

    @property
    def team(self) -> object:
        return self.fold

    @property
    def input_file(self) -> Path:
        return self.tokens.path

    @property
    def trunk_file(self) -> Path:
        return self.trunk.file

    @property
    def images_shown(self) -> int:
        settings = self.recipe.heads
        return self.steps * settings.batch * (2 if settings.loose_boxes else 1)

    def _train(self, team: Sequence[Self], runtime: Runtime) -> list[Trained]:
        nothing, seeds = self.train.rows[:0], [job.seed for job in team]
        examples = Examples(self.tokens.read()["tokens"], self.aspect, *self.train, nothing, nothing, [])
        with one_thread():
            return fit_heads(self.head, examples, self.recipe.heads, seeds, runtime, self.steps)


def member_of(job: "HeadJob | FinetuneJob", trunk: int) -> Member:
    mirrored = isinstance(job, HeadJob) and job.recipe.heads.views == 2
    return Member(trunk=trunk, head=job.head, views=["plain", "mirror"] if mirrored else ["plain"], seed=job.seed)


@dataclass(frozen=True)
class NetworkJob(Job):
    """A whole network, trained on crops. It carries on from its last finished epoch."""

    table: CropTable
    stop: LabelledRows
    positive: list[int]

    @property
    def input_file(self) -> Path:
        return self.table.records.path

    @property
    @abstractmethod
    def images_shown(self) -> int:
        """How many images the network sees, if it does not stop early."""

    def _network_run(self, runtime: Runtime) -> NetworkRun:
        pixels = self.table.pixels(self.trunk.spec.crop)
        examples = Examples(pixels, self.table.aspect, *self.train, *self.stop, self.positive)
        return NetworkRun(self.name, examples, self.recipe, self.seed, runtime, self.checkpoint_file)


@dataclass(frozen=True)
class FinetuneJob(NetworkJob):
    """It also scores the crop table's rows `to_score`, as the machine that trains it is fast enough."""

    head: HeadSpec
    to_score: Ints

    @property
    def images_shown(self) -> int:
        return len(self.train.rows) * self.recipe.finetune.epochs

    @property
    def _scores_file(self) -> Path:
        return self.folder / "scores.safetensors"

    def _train(self, team: Sequence[Self], runtime: Runtime) -> list[Trained]:
        return [finetune(self.trunk.load(), self.head, self._network_run(runtime))]

    def _score(self, runtime: Runtime) -> dict[str, Floats]:
        """By the networks that `predict` runs."""
        trunk = frozen_trunk(self.trunk.spec, self.trunk_file, runtime)
        heads, pixels = frozen_heads([member_of(self, 0)], [self.head_file]), self.table.pixels(self.trunk.spec.crop)

        def score(rows: list[int]) -> tuple[Floats, Floats]:
            return heads.run([list(trunk.extract(list(pixels[rows]), 1))], self.table.aspect[rows].tolist())

        batches = parallel_map(score, batched(self.to_score.tolist(), runtime.batch))
        logits, embeddings = map(np.concatenate, zip(*batches, strict=True))
        return {f"{runtime.precision}.logits": logits, f"{runtime.precision}.embeddings": embeddings}

    def _save(self, trained: Trained) -> None:
        super()._save(trained)
        chosen, arrays = Runtime.choose(self.recipe.device, self.recipe.precision), dict[str, Floats]()
        for precision in {chosen.precision, "fp32"}:
            arrays |= self._score(Runtime(chosen.device, precision))
        write_atomic(self._scores_file, safetensors.numpy.save(arrays))

    def scores_of(self, rows: Ints, precision: str) -> tuple[Floats, Floats]:
        """The logits and embeddings of rows in `to_score`, in fp32 or the recipe's precision."""
        arrays = safetensors.numpy.load_file(self._scores_file)
        places = pd.Index(self.to_score).get_indexer(rows)
        return arrays[f"{precision}.logits"][places], arrays[f"{precision}.embeddings"][places]


@dataclass(frozen=True)
class FewShotJob(NetworkJob):
    """A prototypical network. `groups` gives each row's patient."""

    groups: Ints

    @property
    def images_shown(self) -> int:
        settings = self.recipe.few_shot
        return settings.episodes * settings.ways * (settings.shots + settings.queries)

    def _train(self, team: Sequence[Self], runtime: Runtime) -> list[Trained]:
        return [train_prototypical(self.trunk.load(), self.groups, self._network_run(runtime))]

    def _save(self, trained: Trained) -> None:
        """No model is made of it, so it needs no graph."""
        assert trained.trunk is not None
        save_tensors(trained.trunk.state_dict(), self.trunk_file)


MemberJob = HeadJob | FinetuneJob


def _per_image(step: Callable[[], object], images: int) -> float:
    return _OVERHEAD * min(timeit.repeat(step, number=1, repeat=3)) / images


def _backward(forward: Callable[[], torch.Tensor], runtime: Runtime) -> float:
    with autocast(runtime):
        loss = forward().float().mean()
    loss.backward()
    return loss.item()  # Waits for an accelerator to finish.


def _head_seconds(spec: HeadSpec, members: int, runtime: Runtime) -> float:
    """For one head of a team of `members`."""
    heads, rows = [TokenHead(spec, 0).to(runtime.device).train() for _ in range(members)], np.zeros(32, dtype=int)
    read = TokenReader(np.zeros((1, 1, spec.grid, spec.grid, spec.channels), np.int8), len(rows), runtime)
    aspect = torch.zeros(len(rows), device=runtime.device)
    step = partial(_backward, lambda: logits_together(heads, read(rows, rows, rows > 0), aspect), runtime)
    return _per_image(step, len(rows) * members)


def _tuning_seconds(trunk: Trunk, runtime: Runtime) -> float:
    trunk.to(runtime.device).train().backbone.to(memory_format=torch.channels_last)
    crops = torch.zeros(8 if runtime.on_cpu else 32, *trunk.spec.crop.shape, device=runtime.device)
    with seeded(0, 0, runtime):
        return _per_image(lambda: _backward(lambda: trunk(crops), runtime), len(crops))


def _feature_seconds(extractor: Extractor) -> float:
    crops = [np.zeros(extractor.trunk.spec.crop.shape, np.uint8)]
    return _per_image(lambda: extractor.trunk.extract(crops, extractor.views), extractor.runtime.batch)


def _heads_seconds(jobs: Sequence[HeadJob], tokens: Sequence[TokenTable], runtime: Runtime) -> float:
    training = training_runtime(runtime.device, jobs[0].recipe.precision)

    def on_one_worker(_: None) -> float:
        waiting = [(extractor, count) for table in tokens for extractor, count in table.missing if count]
        features = sum(count * _feature_seconds(own) for own, count in waiting)
        members = len(in_teams(jobs)[0])
        each = {spec: _head_seconds(spec, members, training) for spec in {job.head for job in jobs}}
        return features + sum(job.images_shown * each[job.head] for job in jobs)

    return next(parallel_map(on_one_worker, [None])) / (worker_count() if runtime.on_cpu else 1)


def _networks_seconds(jobs: Sequence[NetworkJob], runtime: Runtime) -> float:
    trunks = {id(job.trunk): job.trunk for job in jobs}
    each = {key: _tuning_seconds(trunk.load(), runtime) for key, trunk in trunks.items()}
    seconds = sum(job.images_shown * each[id(job.trunk)] for job in jobs)
    settings = jobs[0].recipe.finetune
    frozen_share = min(settings.frozen_epochs / settings.epochs, 1) if isinstance(jobs[0], FinetuneJob) else 0
    return seconds * (1 - frozen_share * 2 / 3)


def _time(left: Sequence[Job], tokens: Sequence[TokenTable], runtime: Runtime) -> str:
    where = f"on this machine ({runtime.device}, {runtime.precision}), and "
    if networks := [job for job in left if isinstance(job, NetworkJob)]:
        training = training_runtime(runtime.device, networks[0].recipe.precision)
        return f"about {duration(_networks_seconds(networks, training))} if none stops early {where}"
    heads = [job for job in left if isinstance(job, HeadJob)]
    if sum(job.images_shown for job in heads) < _WORTH_TIMING:
        return ""
    return f"about {duration(_heads_seconds(heads, tokens, runtime))} {where}"


def announce(
    jobs: int, left: Sequence[Job], tokens: Sequence[TokenTable], cache: Cache, runtime: Runtime | None
) -> None:
    """`runtime` is None where other machines will do the work, as this one's speed says nothing of theirs."""
    begun = sum(job.checkpoint_file.exists() for job in left)
    if begun or len(left) < jobs:
        resuming = f", and resuming {begun} more" if begun else ""
        say(f"Reusing {jobs - len(left)} of {jobs} trained members{resuming}.")
    if not left:
        return
    if tokens:
        missing = sum(count for own in tokens for _, count in own.missing)
        views = sum(int(own.used.sum()) * len(own.looks) for own in tokens)
        say(f"Features are needed for {views} crops, and the cache has {views - missing} of them.")
    weights = [job.trunk.file.stat().st_size for job in left if isinstance(job, NetworkJob)]
    disk = sum(own.bytes_to_write for own in tokens) + sum(weights) + _CHECKPOINT_COPIES * max(weights, default=0)
    time, free = _time(left, tokens, runtime) if runtime else "", shutil.disk_usage(cache.root).free
    say(
        f"Estimate for {len(left)} members in all folds: {time}{disk / 1e9:.2f} GB of disk in {cache.root}, where "
        f"{free / 1e9:.1f} GB is free."
    )
