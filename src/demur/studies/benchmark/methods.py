"""The benchmark's methods: each is trained once on one partition, then meets every cohort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.data.recipe import Recipe
from demur.files import file_digest
from demur.io.images.pixels import Pixels
from demur.model.decide import Decider
from demur.model.decisions import Measured
from demur.model.scoring import Scorer, Scores
from demur.progress import say
from demur.report.findings.cases import Triaged
from demur.stats.arrays import Floats, Ints
from demur.stats.familiarity import Familiarity, nearest_neighbour_distance
from demur.stats.uncertainty import energy, msp_uncertainty
from demur.studies.benchmark.cohorts import Cropped
from demur.studies.benchmark.measures import Outcome
from demur.training.crossval import fit_decider, fit_gate, fit_partitions, relative_to_cutoff
from demur.training.freeze import network_of, trunk_files
from demur.training.members import Trainer
from demur.training.nets.fewshot import draw_episode, embed_crops, episode_logits
from demur.training.nets.trunk import Trunk
from demur.training.partitions import Partition
from demur.workers import parallel_map


def _measured(scores: Scores, familiarity: Familiarity) -> Measured:
    """A missing box stops no case here: how a method copes with such a shift is what is being measured."""
    return Measured(scores.logits, familiarity.distance(scores.embeddings), scores.status, np.full(len(scores), False))


@dataclass(frozen=True)
class Classifier:
    """`training` are the training cases' embeddings."""

    score: Callable[[Cropped], Scores]
    decider: Decider
    familiarity: Familiarity
    training: Floats

    def meet(self, cohort: Cropped) -> Outcome:
        scores = self.score(cohort)
        measured = _measured(scores, self.familiarity)
        decisions = self.decider.decide(measured)
        strangeness = {"entropy": decisions.entropy, "msp": msp_uncertainty(decisions.probability)}
        if scores.logits.shape[1] > 1:
            strangeness["mutual_information"] = decisions.mutual_information
        strangeness |= {
            "energy": energy(scores.logits),
            "nearest_neighbour": nearest_neighbour_distance(scores.embeddings, self.training),
            "unfamiliarity": measured.unfamiliarity,
        }
        ungated = replace(self.decider, cutoff=None).decide(measured).tier
        return Outcome(
            Triaged.of(cohort.cases, decisions), cohort.cases.cohort.cases.label.to_numpy(), ungated, strangeness
        )


def network_method(trainer: Trainer, part: Partition) -> Classifier:
    (fitted,) = fit_partitions(trainer, [part])
    digests = list(map(file_digest, trunk_files(fitted)))
    scorer = Scorer.of(network_of(fitted), digests, trainer.runtime).with_cache(trainer.cache)

    def score(cohort: Cropped) -> Scores:
        say(f"Scoring {cohort.cases.cohort.name}")
        return cohort.table.score(scorer, cohort.cases.row)

    return Classifier(score, fitted.decider, fitted.gate.familiarity, trainer.embeddings(fitted.jobs)[part.train])


def _per_case(cohort: Cropped, describe: Callable[[Sequence[Pixels]], Floats], batch: int) -> Floats:
    """The mean over each case's views of what `describe` makes of their first crops."""
    crops, (rows, case) = cohort.table.pixels(cohort.table.crops[0]), cohort.table.rows_of(cohort.cases.row)
    described = parallel_map(lambda at: describe(list(crops[rows[at : at + batch]])), range(0, len(rows), batch))
    views = np.bincount(case)
    return np.asarray(np.add.reduceat(np.concatenate(list(described)), views.cumsum() - views) / views[:, None])


def _mean_colour(cohort: Cropped) -> Floats:
    return _per_case(cohort, lambda crops: np.mean(crops, axis=(1, 2)), 64)


def colour_method(training: Cropped, recipe: Recipe, part: Partition) -> Classifier:
    """Logistic regression on three numbers. A network that does no better has learnt little else."""
    cases, colour = training.cases, _mean_colour(training)
    model = make_pipeline(StandardScaler(), LogisticRegression(C=100, max_iter=1000))
    model.fit(colour[part.train], cases.class_index[part.train])

    def score(cohort: Cropped) -> Scores:
        own = _mean_colour(cohort)
        values = model.decision_function(own)
        logits = values if values.ndim == 2 else np.column_stack([-values / 2, values / 2])
        return Scores(logits[:, None], own, np.full(len(own), "", dtype=object))

    gate, plain = fit_gate(cases, recipe, part, colour), recipe.model_copy(update={"dropout_passes": 0})
    relative = relative_to_cutoff(_measured(score(training), gate.familiarity), gate)
    decider = fit_decider(cases, plain, part.stop, part.stop, relative, gate)[0]
    return Classifier(score, decider, gate.familiarity, colour[part.train])


@dataclass(frozen=True)
class FewShotMethod:
    trainer: Trainer
    trunk: Trunk

    @classmethod
    def trained(cls, trainer: Trainer, part: Partition) -> "FewShotMethod":
        job = trainer.few_shot_job(part)
        trainer.run([job])
        return cls(trainer, Trunk.load(job.trunk.spec, job.trunk_file).freeze(trainer.runtime))

    def tasks(self, cohort: Cropped) -> tuple[list[tuple[Ints, Floats]], bool]:
        """Tasks drawn from the cohort itself, and whether they set its positives against its negatives."""
        cases, settings, runtime = cohort.cases, self.trainer.recipe.few_shot, self.trainer.runtime
        embeddings = _per_case(cohort, lambda crops: embed_crops(self.trunk, crops, runtime), runtime.batch)
        binary = settings.ways == 2 and len(np.unique(cases.label)) == 2
        classes = cases.label.astype(int) if binary else cases.class_index
        rng, tasks = np.random.default_rng(self.trainer.recipe.seed), []
        for _ in range(settings.test_tasks):
            episode = draw_episode(classes, cases.group, settings.ways, settings.shots, None, rng)
            tasks.append((episode.answers, softmax(episode_logits(embeddings, episode).astype(float), axis=1)))
        return tasks, binary
