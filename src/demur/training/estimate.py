"""Say what a study will cost before it starts, from a few timed steps on this machine."""

import shutil
import timeit
from collections.abc import Callable, Sequence

import numpy as np
import torch

from demur.model.cache import Cache
from demur.model.extraction import Extractor
from demur.model.runtime import Runtime
from demur.model.specs import HeadSpec
from demur.progress import duration, say
from demur.training.jobs import FinetuneJob, HeadJob, Job, NetworkJob
from demur.training.nets.devices import autocast, training_runtime
from demur.training.nets.finetune import seeded
from demur.training.nets.heads import TokenReader, new_head
from demur.training.nets.trunk import Trunk
from demur.training.tokens import TokenTable
from demur.workers import parallel_map, worker_count

_OVERHEAD = 1.25
"""What the timed step leaves out: fetching rows, augmentation, the optimiser and validation."""

_WORTH_TIMING = 5000
"""Below so many images shown to a head, the work is over before an estimate is of use."""
_CHECKPOINT_COPIES = 8
"""Weights, best weights and two Adam moments, in the old checkpoint and in the one replacing it."""


def _per_image(step: Callable[[], object], images: int) -> float:
    return _OVERHEAD * min(timeit.repeat(step, number=1, repeat=3)) / images


def _backward(forward: Callable[[], torch.Tensor], runtime: Runtime) -> float:
    with autocast(runtime):
        loss = forward().float().mean()
    loss.backward()
    return loss.item()  # Waits for an accelerator to finish.


def _head_seconds(spec: HeadSpec, runtime: Runtime) -> float:
    head, rows = new_head(spec).to(runtime.device).train(), np.zeros(32, dtype=int)
    read = TokenReader(np.zeros((1, 1, spec.grid, spec.grid, spec.channels), np.int8), len(rows), runtime)
    aspect = torch.zeros(len(rows), device=runtime.device)
    return _per_image(lambda: _backward(lambda: head(read(rows, rows), aspect), runtime), len(rows))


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
        each = {spec: _head_seconds(spec, training) for spec in {job.head for job in jobs}}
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
    if begun:
        say(f"Reusing {jobs - len(left)} of {jobs} trained members, and resuming {begun} more.")
    elif len(left) < jobs:
        say(f"Reusing {jobs - len(left)} of {jobs} trained members.")
    if not left:
        return
    if tokens:
        missing = sum(count for own in tokens for _, count in own.missing)
        views = sum(int(own.used.sum()) * len(own.looks) for own in tokens)
        say(f"{missing} of {views} crops go through the trunk; the cache has the features of {views - missing}.")
    weights = [job.trunk.file.stat().st_size for job in left if isinstance(job, NetworkJob)]
    disk = sum(own.bytes_to_write for own in tokens) + sum(weights) + _CHECKPOINT_COPIES * max(weights, default=0)
    time, free = _time(left, tokens, runtime) if runtime else "", shutil.disk_usage(cache.root).free
    say(
        f"Estimate for {len(left)} members: {time}{disk / 1e9:.2f} GB of disk in {cache.root}, where "
        f"{free / 1e9:.1f} GB is free."
    )
