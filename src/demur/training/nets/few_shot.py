"""Few-shot learning: episodes, and a trunk trained on them as a prototypical network (Snell et al., 2017)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from demur.data.patients import Numbers
from demur.data.recipe import FewShot
from demur.errors import InputError
from demur.io.images.pixels import Pixels
from demur.model.runtime import Runtime
from demur.stats.arrays import Floats, Ints
from demur.training.nets.devices import autocast, scoring
from demur.training.nets.finetune import NetworkRun, apply_in_batches, augment, crops_of, seeded
from demur.training.nets.heads import History, Trained
from demur.training.nets.network import as_batch
from demur.training.nets.trunk import Trunk

_ATTEMPTS = 50


class Episode(NamedTuple):
    """`support` is `(ways, shots)` rows. `answers` gives each query's place in `classes`."""

    classes: Numbers
    support: Numbers
    query: Numbers
    answers: Numbers


def _attempt(
    classes: Numbers, groups: Numbers, chosen: Numbers, shots: int, queries: int | None, rng: np.random.Generator
) -> Episode | None:
    # Taking whole patients in turn uses up as few of them as it can, which leaves more to query.
    patient = np.unique(groups, return_inverse=True)[1]
    order = np.lexsort((rng.random(len(groups)), rng.permutation(patient.max() + 1)[patient]))
    support = [order[classes[order] == kind][:shots] for kind in chosen]
    free = ~np.isin(groups, groups[np.concatenate(support)])
    query = [rng.permutation(np.flatnonzero(free & (classes == kind)))[:queries] for kind in chosen]
    if not all(map(len, query)):
        return None
    answers = np.repeat(np.arange(len(chosen)), list(map(len, query)))
    return Episode(chosen, np.stack(support), np.concatenate(query), answers)


def draw_episode(
    classes: Numbers, groups: Numbers, ways: int, shots: int, queries: int | None, rng: np.random.Generator
) -> Episode:
    """Up to `queries` queries for each class; None takes all. Support and query never share a patient."""
    present = np.unique(classes)
    for _ in range(_ATTEMPTS if len(present) >= ways else 0):
        if episode := _attempt(classes, groups, np.sort(rng.choice(present, ways, replace=False)), shots, queries, rng):
            return episode
    raise InputError(
        f"A {ways}-way {shots}-shot task needs {ways} classes, each with {shots} cases and one more from another "
        f"patient. These classes have {', '.join(str(np.sum(classes == kind)) for kind in present)} cases."
    )


def _logits(support: Tensor, query: Tensor) -> Tensor:
    """Minus the Euclidean distance of `(queries, width)` to the means of `(ways, shots, width)`."""
    return -torch.cdist(query, support.mean(dim=1), compute_mode="donot_use_mm_for_euclid_dist")


def episode_logits(embeddings: Floats, episode: Episode) -> Floats:
    """`(queries, ways)` logits."""
    return _logits(torch.from_numpy(embeddings[episode.support]), torch.from_numpy(embeddings[episode.query])).numpy()


def _validate(embeddings: Floats, classes: Ints, groups: Ints, settings: FewShot, seed: int) -> dict[str, float]:
    rng, losses, right = np.random.default_rng(seed), [], []
    for _ in range(settings.validation_episodes):
        episode = draw_episode(classes, groups, settings.ways, settings.shots, settings.queries, rng)
        logits = episode_logits(embeddings, episode)
        losses.append(float(functional.cross_entropy(torch.from_numpy(logits), torch.from_numpy(episode.answers))))
        right.append(np.mean(logits.argmax(axis=1) == episode.answers))
    return {"stop_loss": float(np.mean(losses)), "monitored": float(np.mean(right))}


def _embed(trunk: Trunk, crops: Tensor) -> Tensor:
    features: Tensor = trunk(crops)
    return features.mean(dim=(1, 2), dtype=torch.float32)


def train_prototypical(trunk: Trunk, groups: Ints, run: NetworkRun) -> Trained:
    """Keep the trunk that did best at validation. Each run of `validate_every` episodes counts as an epoch."""
    examples, settings, runtime = run.examples, run.recipe.few_shot, run.runtime
    trunk.to(runtime.device).backbone.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(
        trunk.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    shape = settings.ways, settings.shots

    def episodes_left(history: History) -> int:
        return settings.episodes - len(history) * settings.validate_every

    def epoch_after(history: History) -> dict[str, float]:
        trunk.train()
        losses = []
        with seeded(run.seed, len(history), runtime) as (rng, generator):
            for _ in range(min(settings.validate_every, episodes_left(history))):
                episode = draw_episode(examples.train_classes, groups[examples.train], *shape, settings.queries, rng)
                rows = examples.train[np.append(episode.support, episode.query)]
                crops = augment(crops_of(examples, rows, runtime), run.recipe.augment, generator)
                with autocast(runtime):
                    embeddings = _embed(trunk, crops)
                support, query = embeddings.split([episode.support.size, len(episode.query)])
                answers = torch.from_numpy(episode.answers).to(runtime.device)
                loss = functional.cross_entropy(_logits(support.unflatten(0, shape), query), answers)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        trunk.eval()
        held = apply_in_batches(lambda crops: _embed(trunk, crops), examples, examples.stop, runtime)
        validated = _validate(held, examples.stop_classes, groups[examples.stop], settings, run.seed)
        return {"loss": float(np.mean(losses))} | validated

    return Trained(run.train(trunk, optimizer, epoch_after, lambda history: episodes_left(history) <= 0), trunk=trunk)


def embed_crops(trunk: Trunk, crops: Sequence[Pixels], runtime: Runtime) -> Floats:
    """Embeddings of at most one batch of crops, by a frozen trunk."""
    with scoring(runtime):
        return _embed(trunk, as_batch(crops, runtime))[: len(crops)].cpu().numpy()
