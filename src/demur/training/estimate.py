"""Say what a study will cost before it starts, from a few timed steps on this machine."""

import shutil
from collections.abc import Sequence

from demur.nets.runtime import Runtime, parallel_map, worker_count
from demur.nets.timing import head_seconds, token_seconds, tuning_seconds
from demur.progress import duration, say
from demur.training.jobs import Job
from demur.training.prepare import Prepared

_WORTH_TIMING = 5000
"""Below so many images shown to a network, the work is over before an estimate is of use."""
_CHECKPOINT_COPIES = 8
"""Weights, best weights and two Adam moments, in the old checkpoint and in the one replacing it."""


def _images_shown(job: Job) -> int:
    if job.head is None:
        few = job.recipe.few_shot
        return few.episodes * few.ways * (few.shots + few.queries)
    return len(job.train) * (job.recipe.heads.epochs if job.frozen else job.recipe.finetune.epochs)


def _seconds(jobs: Sequence[Job], runtime: Runtime) -> float:
    """For jobs that share one trunk."""
    first, shown = jobs[0], sum(map(_images_shown, jobs))
    if first.head is None or not first.frozen:
        settings = first.recipe.finetune
        frozen_share = 0 if first.head is None else min(settings.frozen_epochs / settings.epochs, 1)
        return shown * tuning_seconds(first.trunk.load(), runtime) * (1 - frozen_share * 2 / 3)
    head, missing = first.head, first.inputs.count - first.inputs.done

    def on_one_worker(_: None) -> float:
        features = missing and missing * token_seconds(first.trunk.load(), first.recipe, runtime)
        return features + shown * head_seconds(head, runtime)

    return next(parallel_map(on_one_worker, [None])) / (worker_count() if runtime.on_cpu else 1)


def announce(jobs: Sequence[Job], prepared: Prepared, runtime: Runtime) -> None:
    left = [job for job in jobs if not job.done]
    if len(left) < len(jobs) or any(job.started for job in left):
        begun = sum(job.started for job in left)
        say(
            f"Reusing {len(jobs) - len(left)} of {len(jobs)} trained members"
            + f", and resuming {begun} more" * bool(begun)
            + "."
        )
    if not left:
        return
    stores = {job.inputs for job in left}
    weights = [job.trunk.file.stat().st_size for job in left if not job.frozen]
    disk = sum((store.count - store.done) * store.dtype.itemsize for store in stores)
    disk += sum(weights) + _CHECKPOINT_COPIES * max(weights, default=0)
    by_trunk = [
        [job for job in left if job.trunk is trunk] for trunk in {id(job.trunk): job.trunk for job in left}.values()
    ]
    time = ""
    if not left[0].frozen or sum(map(_images_shown, left)) >= _WORTH_TIMING:
        seconds = sum(_seconds(group, runtime) for group in by_trunk)
        time = f"about {duration(seconds)}" + " if none stops early" * (not left[0].frozen) + " on this machine, and "
    folder = prepared.crops.path.parents[2]
    free = shutil.disk_usage(folder).free
    say(
        f"Estimate for {len(left)} members ({runtime.device}, {runtime.precision}): {time}{disk / 1e9:.2f} GB of "
        f"disk in {folder}, where {free / 1e9:.1f} GB is free."
    )
