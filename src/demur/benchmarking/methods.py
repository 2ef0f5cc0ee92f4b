"""The benchmark's methods: each is trained once on one partition, then meets every cohort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.benchmarking.measures import Outcome
from demur.cohorts.episodes import draw_episode
from demur.findings.cases import Triaged
from demur.inference.decide import Decider, prediction_table
from demur.inference.scoring import score_cases
from demur.nets.fewshot import embed_crops, episode_logits
from demur.nets.runtime import parallel_map
from demur.nets.trunk import Trunk
from demur.progress import track
from demur.schema.recipe import Recipe
from demur.stats.arrays import Floats, Ints
from demur.stats.familiarity import Familiarity, cutoff, nearest_neighbour_distance
from demur.stats.uncertainty import energy, msp_uncertainty
from demur.training.crossval import FittedGate, fit_partitions, settle
from demur.training.freeze import network_of
from demur.training.material import Material
from demur.training.members import Trainer
from demur.training.partitions import Partition


@dataclass(frozen=True)
class Classifier:
    """`score` gives a cohort's logits and embeddings. `training` are the training cases' embeddings."""

    score: Callable[[Material], tuple[Floats, Floats]]
    decider: Decider
    familiarity: Familiarity
    training: Floats

    def meet(self, cohort: Material) -> Outcome:
        logits, embeddings = self.score(cohort)
        unfamiliarity = self.familiarity.distance(embeddings)
        table = prediction_table(
            cohort.cohort.cases, cohort.outcome, self.decider.answers(logits, unfamiliarity), False
        )
        scores = {
            "entropy": table.entropy.to_numpy(),
            "msp": msp_uncertainty(table.probability.to_numpy()),
            **({"mutual_information": table.mutual_information.to_numpy()} if logits.shape[1] > 1 else {}),
            "energy": energy(logits),
            "nearest_neighbour": nearest_neighbour_distance(embeddings, self.training),
            "unfamiliarity": unfamiliarity,
        }
        ungated = replace(self.decider, cutoff=None).answers(logits, unfamiliarity).tier.to_numpy(object)
        return Outcome(Triaged.of(table, cohort.group), cohort.cohort.cases.label.to_numpy(), ungated, scores)


def network_method(trainer: Trainer, part: Partition, cluster: str | None) -> Classifier:
    (fitted,) = fit_partitions(trainer, [part], cluster)
    network = network_of(fitted).accelerate(trainer.runtime)

    def score(material: Material) -> tuple[Floats, Floats]:
        scores = score_cases(network, material.cohort.views, trainer.recipe.slides)
        pairs = [
            (case.logits, case.embedding) for case in track(scores, f"Scoring {material.cohort.name}", len(material))
        ]
        return np.stack([logits for logits, _ in pairs]), np.stack([embedding for _, embedding in pairs])

    return Classifier(score, fitted.decider, fitted.gate.familiarity, trainer.embeddings(fitted.jobs, part.train))


def _per_case(material: Material, describe: Callable[[Sequence[np.ndarray]], Floats], batch: int) -> Floats:
    """The mean over each case's views of what `describe` makes of their cached crops."""
    cases, crops = np.arange(len(material)), material.prepared.crops.read()["crop0"]
    rows = material.prepared.view_rows(cases)[0]
    described = parallel_map(lambda at: describe(list(crops[rows[at : at + batch]])), range(0, len(rows), batch))
    return material.prepared.pool(np.concatenate(list(described)), cases)


def _mean_colour(material: Material) -> Floats:
    return _per_case(material, lambda crops: np.mean(crops, axis=(1, 2)), 64)


def colour_method(material: Material, recipe: Recipe, part: Partition) -> Classifier:
    """Logistic regression on three numbers. A network that does no better has learnt little else."""
    colour = _mean_colour(material)
    model = make_pipeline(StandardScaler(), LogisticRegression(C=100, max_iter=1000)).fit(
        colour[part.train], material.kind[part.train]
    )

    def logits_of(colours: Floats) -> Floats:
        values = model.decision_function(colours)
        return np.asarray(values if values.ndim == 2 else np.column_stack([-values / 2, values / 2]))[:, None]

    familiarity = Familiarity.fit(colour[part.train])
    distances = familiarity.distance(colour)
    gate = FittedGate(
        familiarity, cutoff(distances[part.stop], recipe.policy.familiar_share), part.stop, distances[part.stop]
    )
    plain = recipe.model_copy(update={"dropout_passes": 0})
    decider = settle(material, plain, part.stop, part.stop, logits_of(colour), distances / gate.cutoff, gate)[0]
    return Classifier(
        lambda cohort: (logits_of(own := _mean_colour(cohort)), own), decider, familiarity, colour[part.train]
    )


@dataclass(frozen=True)
class FewShotMethod:
    trainer: Trainer
    trunk: Trunk

    @classmethod
    def trained(cls, trainer: Trainer, part: Partition, cluster: str | None) -> "FewShotMethod":
        job = trainer.job(part, 0, few_shot=True)
        trainer.run([job], cluster)
        return cls(trainer, Trunk.load(job.trunk.spec, job.trunk_file).freeze(trainer.runtime))

    def tasks(self, cohort: Material) -> tuple[list[tuple[Ints, Floats]], bool]:
        """Tasks drawn from the cohort itself, and whether they set its positives against its negatives."""
        settings, runtime = self.trainer.recipe.few_shot, self.trainer.runtime
        embeddings = _per_case(cohort, lambda crops: embed_crops(self.trunk, crops, runtime), runtime.batch)
        binary = settings.ways == 2 and len(np.unique(cohort.label)) == 2
        classes, rng = (
            cohort.label.astype(int) if binary else cohort.kind,
            np.random.default_rng(self.trainer.recipe.seed),
        )
        episodes = [
            draw_episode(classes, cohort.group, settings.ways, settings.shots, None, rng)
            for _ in range(settings.test_tasks)
        ]
        return [
            (episode.answers, softmax(episode_logits(embeddings, episode).astype(float), axis=1))
            for episode in episodes
        ], binary
