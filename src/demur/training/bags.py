"""Train members on bags of tiles, from labels of whole slides. It reads one bag at a time, and needs no torch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import log_softmax

from demur.data.case import CaseCheck
from demur.data.checked import CheckedCohort
from demur.data.patients import assign_parts
from demur.data.recipe import Recipe
from demur.model.bags import BagScorer, ReadBag, strangest_tile
from demur.model.pooling import TOP_TILES, BagHead, waves
from demur.progress import track
from demur.stats.arrays import Floats, Ints
from demur.stats.familiarity import Familiarity
from demur.training.crossval import FittedDistance, HeldOut, Scores, gate_split
from demur.training.partitions import Partition

_INNER_FOLDS = 5
_FREQUENCIES = 1024
_RIDGE = 1.0
"""As a multiple of the inputs' mean squared distance from their centre."""
_ROUNDS = 3
_SAMPLED_TILES = 20_000
_LEAST_PULL = 1e-2


@dataclass(frozen=True)
class BagTable:
    """Every view's vectors in one scratch file. Cases are numbered as they were read, as in `CheckedCohort.row`."""

    path: Path
    width: int
    read: list[list[ReadBag]]
    """Each case's views. Their bags have no vectors, and no layout."""
    starts: Ints
    """Each case's first row in the file, and last the number of rows."""

    @classmethod
    def of(cls, cases: Iterable[Iterable[ReadBag]], width: int, path: Path) -> "BagTable":
        read, starts = list[list[ReadBag]](), [0]
        with path.open("wb") as file:
            for bags in cases:
                read.append([])
                for own in bags:
                    if own.bag:
                        file.write(own.bag.vectors.data)
                    read[-1].append(
                        own._replace(bag=own.bag and own.bag._replace(vectors=np.zeros(0, np.float32), layout=None))
                    )
                starts.append(file.tell() // (4 * width))
        return cls(path, width, read, np.array(starts))

    @property
    def checks(self) -> list[CaseCheck]:
        """As in prediction, an exam or a patient can do without a blank slide."""
        kept = ([own for own in bags if not (own.view.part and "blank" in own.check.problems)] for bags in self.read)
        return [CaseCheck(tuple(own.check for own in some or bags)) for some, bags in zip(kept, self.read, strict=True)]

    def vectors(self, row: int) -> Floats:
        """Mapped for this case alone, so that they leave memory with it."""
        start, end = self.starts[row : row + 2]
        return np.asarray(np.memmap(self.path, np.float32, "r", 4 * self.width * start, (end - start, self.width)))

    def bags(self, row: int) -> Iterator[ReadBag]:
        vectors = self.vectors(row)
        for own in self.read[row]:
            tiles = own.check.tiles[0] if own.bag else 0
            yield own._replace(bag=own.bag and own.bag._replace(vectors=vectors[:tiles]))
            vectors = vectors[tiles:]


class _Line(NamedTuple):
    weights: Floats
    bias: Floats


def _ridge(inputs: Floats, targets: Floats, counts: Floats) -> _Line:
    """Weighted ridge regression of `(cases, outputs)` targets, solved over whichever is fewer: cases or inputs."""
    centre, level = (np.average(own, axis=0, weights=counts) for own in (inputs, targets))
    root = np.sqrt(counts)[:, None]
    rows, wanted = ((inputs - centre) * root).astype(np.float32), (targets - level) * root
    is_wide = len(rows) < rows.shape[1]
    gram = (rows @ rows.T if is_wide else rows.T @ rows).astype(float)
    gram[np.diag_indices(len(gram))] += _RIDGE * np.trace(gram) / counts.sum() + 1e-9
    solved = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), wanted if is_wide else rows.T @ wanted)
    weights = rows.T @ solved if is_wide else solved
    return _Line(weights, level - centre @ weights)


def _balanced(is_of_class: Floats, counts: Floats) -> Floats:
    """The same total weight, half of it on each side."""
    share = np.clip(np.average(is_of_class, weights=counts), 1e-6, 1 - 1e-6)
    return np.asarray(counts / np.where(is_of_class, 2 * share, 2 - 2 * share))


def _mixture(of_mean: Floats, of_tiles: Floats, classes: Ints) -> tuple[float, Floats, Floats]:
    """The weights of the mean's scores and of each class's top tiles, and the biases, by cross-entropy."""
    width, onehot = of_mean.shape[1], np.eye(of_mean.shape[1])[classes]

    def loss(theta: Floats) -> tuple[float, Floats]:
        log_probability = log_softmax(theta[0] * of_mean + theta[1 : 1 + width] * of_tiles + theta[1 + width :], axis=1)
        residual = np.exp(log_probability) - onehot
        gradient = [[np.sum(residual * of_mean)], (residual * of_tiles).sum(axis=0), residual.sum(axis=0)]
        value = -np.sum(log_probability * onehot) + _LEAST_PULL * theta @ theta
        return value, np.concatenate(gradient) + 2 * _LEAST_PULL * theta

    bounds = [(0, np.inf)] * (1 + width) + [(-np.inf, np.inf)] * width
    theta = scipy.optimize.minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return theta[0], theta[1 : 1 + width], theta[1 + width :]


@dataclass(frozen=True)
class BagTrainer:
    """Partitions number the cases as `cases` has them."""

    cases: CheckedCohort
    table: BagTable
    recipe: Recipe

    def _vectors(self, case: int) -> Floats:
        return self.table.vectors(self.cases.row[case])

    @cached_property
    def _means(self) -> Floats:
        return np.stack([self._vectors(case).mean(axis=0, dtype=float) for case in range(len(self.cases))])

    def _sample(self, cases: Ints) -> Floats:
        """Tiles that are spread evenly over these cases."""
        each = math.ceil(_SAMPLED_TILES / len(cases))
        return np.concatenate([np.array(own[:: math.ceil(len(own) / each)]) for own in map(self._vectors, cases)])

    def _top_tiles(self, cases: Ints, directions: Floats) -> Floats:
        """`(directions, cases, width)`: the mean vector of each bag's highest tiles in each direction."""
        pooled = np.empty((directions.shape[1], len(cases), self.table.width), np.float32)
        for place, vectors in enumerate(map(self._vectors, cases)):
            scores = vectors @ directions.astype(np.float32)
            tiles = np.argpartition(scores, -min(TOP_TILES, len(scores)), axis=0)[-TOP_TILES:]
            pooled[:, place] = vectors[tiles].mean(axis=0)
        return pooled

    def _fit_tile_scores(self, cases: Ints, learns: Sequence[Ints]) -> tuple[Floats, Floats]:
        """Each member's `(width, classes)` weights, with the biases after them, and its score of each case.

        A class's score starts from the bags' means. Each round then takes every bag's top tiles by it, and learns to
        tell those of the class from the other bags' top tiles of all rounds so far.
        """
        spread, onehot = (
            self._sample(cases).std(axis=0) + 1e-6,
            np.eye(len(self.cases.classes))[self.cases.class_index[cases]],
        )
        tasks = [(rows, is_of_class[rows]) for rows in learns for is_of_class in onehot.T]
        rounds = [np.broadcast_to(self._means[cases], (len(tasks), len(cases), self.table.width))]
        for _ in range(_ROUNDS + 1):
            lines = []
            for task, (rows, target) in enumerate(tasks):
                others = [earlier[task, rows[target == 0]] for earlier in rounds[1:-1]]
                inputs = np.concatenate([rounds[-1][task, rows], *others]) / spread
                target = np.append(target, np.zeros(len(inputs) - len(target)))
                counts = _balanced(target, np.where(target, 1, 1 / (1 + len(others))))
                lines.append(_ridge(inputs, target[:, None], counts))
            directions = np.hstack([own.weights for own in lines]) / spread[:, None]
            rounds.append(self._top_tiles(cases, directions))
        biases, shape = np.concatenate([own.bias for own in lines]), (len(learns), len(self.cases.classes), -1)
        scores = np.einsum("tcw,wt->tc", rounds[-1], directions) + biases[:, None]
        return np.vstack([directions, biases]).T.reshape(shape).swapaxes(1, 2), scores.reshape(shape).swapaxes(1, 2)

    def fit(self, cases: Ints) -> list[BagHead]:
        """Each member leaves a fifth of these cases out, and the two scores are weighed on all five fifths."""
        recipe, classes, means = self.recipe, self.cases.class_index[cases], self._means[cases]
        fold = assign_parts(classes, self.cases.group[cases], [1 / _INNER_FOLDS] * _INNER_FOLDS, recipe.seed)
        left_out = [fold == member % _INNER_FOLDS for member in range(max(recipe.members, _INNER_FOLDS))]
        learns = [np.flatnonzero(~own) for own in left_out]
        of_tiles, tile_scores = self._fit_tile_scores(cases, learns)
        centre, onehot = means.mean(axis=0), np.eye(len(self.cases.classes))[classes]
        scale = math.sqrt(self.table.width) * (means.std(axis=0) + 1e-6)
        of_mean, mean_scores = [], []
        for member, rows in enumerate(learns):
            draws = np.random.default_rng(recipe.seed_of(member)).normal(size=(self.table.width, _FREQUENCIES))
            frequencies = (draws / scale[:, None]).astype(np.float32)
            features = waves(means, centre, frequencies)
            line = _ridge(features[rows], onehot[rows], np.ones(len(rows)))
            of_mean.append((frequencies, line))
            mean_scores.append(features @ line.weights + line.bias)
        unseen = np.array(left_out)
        alpha, beta, bias = _mixture(np.array(mean_scores)[unseen], tile_scores[unseen], classes[unseen.nonzero()[1]])
        weights = (
            (centre, frequencies, alpha * line.weights, beta * tiles[:-1], alpha * line.bias + beta * tiles[-1] + bias)
            for (frequencies, line), tiles in zip(of_mean, of_tiles, strict=True)
        )
        return [BagHead(*(part.astype(np.float32) for part in own)) for own in weights][: recipe.members]

    def train(self, parts: Sequence[Partition]) -> tuple[list[HeldOut], list[BagScorer]]:
        """Each partition's scores of the cases that it holds out, and its members."""
        trained, scorers = [], []
        for part in track(parts, f"Training {parts[-1].name}", len(parts)):
            fit, gate_cases = gate_split(self.cases, self.recipe, part)
            scorer = BagScorer(self.fit(part.train), Familiarity.fit(self._sample(fit)), self.cases.positive_indices)
            scores = {case: scorer.score(self.table.bags(self.cases.row[case])) for case in part.test.tolist()}
            trained.append(HeldOut(part, [], FittedDistance(scorer.familiarity, gate_cases), scores))
            scorers.append(scorer)
        out_of_fold = {case: scored for own in trained for case, scored in own.scores.items()}
        return [self._with_gate_cases(own, out_of_fold) for own in trained], scorers

    def _with_gate_cases(self, own: HeldOut, out_of_fold: Scores) -> HeldOut:
        """Which tile is strangest depends on the distance, so the cases that set this gate are judged by its own."""
        familiarity, scores = own.distance.familiarity, dict(own.scores)
        for case in own.distance.held_out.tolist():
            bags = (read.bag.vectors for read in self.table.bags(self.cases.row[case]) if read.bag)
            strangest = np.stack([strangest_tile(vectors, familiarity) for vectors in bags])
            scores[case] = replace(out_of_fold[case], embeddings=strangest[[familiarity.distance(strangest).argmax()]])
        return own._replace(scores=scores)
