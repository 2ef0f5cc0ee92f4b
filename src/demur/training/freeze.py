"""Turn a partition's members and statistics into a model folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np

from demur import __version__
from demur.data.checked import CheckedCohort
from demur.data.crop import Crop
from demur.data.performance import Performance
from demur.data.policy import Gate, Reference
from demur.data.recipe import Recipe
from demur.model.card import Certificate, Finder, Inputs, ModelCard, Named, Provenance, StoredPolicySettings, TierWords
from demur.model.folder import FINDER_FILES, head_file, trunk_file, write_folder
from demur.model.networks import Proposer, StoredNetwork, frozen_trunk
from demur.model.probe import probe_box, probe_logits
from demur.model.runtime import INT8, PLAIN, Runtime
from demur.model.scoring import Scorer
from demur.model.specs import Probe, TrunkSpec
from demur.report.findings.study import sources_of
from demur.stats import drift
from demur.training.crossval import Fitted, pooled_over_folds
from demur.training.finder import FinderTrainer, FoundStudy
from demur.training.jobs import uncalibrated_member
from demur.training.members import Trainer


def today() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _trunks(fitted: Fitted) -> dict[tuple[Path, Crop], TrunkSpec]:
    """Heads on one frozen trunk share it; each fine-tuned member brings its own."""
    return {(job.trunk_file, job.trunk.spec.crop): job.trunk.spec for job in fitted.jobs}


def trunk_files(fitted: Fitted) -> list[Path]:
    return [file for file, _ in _trunks(fitted)]


def network_of(fitted: Fitted) -> StoredNetwork:
    trunks, members = _trunks(fitted), []
    for job, scaling in zip(fitted.jobs, fitted.decider.scalings, strict=True):
        index = list(trunks).index((job.trunk_file, job.trunk.spec.crop))
        members.append(uncalibrated_member(job, index).model_copy(update={"calibration": scaling}))
    head_files = [job.head_file for job in fitted.jobs]
    return StoredNetwork(list(trunks.values()), trunk_files(fitted), members, head_files)


def _probe(network: StoredNetwork, runtime: Runtime) -> Probe:
    def logits_in(own: Runtime) -> list[list[float]]:
        logits: list[list[float]] = probe_logits(Scorer.of(network, [""] * len(network.trunks), own)).tolist()
        return logits

    return Probe(logits=logits_in(PLAIN), int8_logits=logits_in(INT8) if runtime == INT8 else None)


def _reference(cases: CheckedCohort, recipe: Recipe, final: Fitted, folds: Sequence[Fitted]) -> Reference:
    """Logits are of cases held out of training. Distances are the deployed gate's, of cases held out of it."""
    measured, more_probabilities = final.measured, None
    if recipe.protocol == "cross-fit":
        out_of_fold = pooled_over_folds([fold.part for fold in folds], [fold.measured for fold in folds])
        measured = replace(measured, logits=out_of_fold.logits)
        # Probabilities do not depend on the gate, so every out-of-fold case can sharpen theirs.
        more_probabilities = final.basis.probability[cases.patients.drawn & np.isfinite(final.basis.probability)]
    watched = final.gate.held_out[cases.patients.drawn[final.gate.held_out]]
    batch = drift.Batch.of(final.decider.decide(measured[watched]))
    return drift.summarise(batch, float(cases.label.mean()), more_probabilities)


def _provenance(cases: CheckedCohort, recipe: Recipe, performance: Performance) -> Provenance:
    without_paths = {
        "weights": Path(recipe.weights).name,
        "more_crops": [crop.model_dump() for crop in recipe.crops[1:]],
    }
    return Provenance(
        created=today(),
        versions={"demur": __version__}
        | {name: version(name) for name in ("torch", "timm", "onnxruntime", "pillow", "numpy")},
        recipe=recipe.model_dump(mode="json") | without_paths,
        cases=len(cases),
        patients=int(cases.patients.independent.sum()),
        class_counts=dict(zip(cases.classes, np.bincount(cases.class_index).tolist(), strict=True)),
        findings=performance.model_dump(),
        trained_on=sources_of(cases.cohort),
    )


@dataclass(frozen=True)
class FrozenFinder:
    """`images` are all that it or its thresholds learned from."""

    card: Finder
    files: tuple[Path, Path]
    images: list[str]


def freeze_finder(finders: FinderTrainer, study: FoundStudy, performance: Performance) -> FrozenFinder:
    cases, recipe, job, (*folds, final) = finders.frames.cases, finders.trainer.recipe, study.jobs[-1], study.fitted
    certificate = Certificate(
        calibrations=list(final.decider.scalings),
        gate=Gate(
            enabled=recipe.policy.familiarity_gate, cutoff=final.gate.cutoff, development_cutoff=final.gate.cutoff
        ),
        policy=final.decider.policy,
        policy_settings=StoredPolicySettings.taken_from(recipe.policy),
        reference=_reference(cases, recipe, final, folds),
        provenance=_provenance(cases, recipe, performance),
    )
    card = Finder(
        trunk=job.trunk.spec,
        head=job.head,
        min_confidence=recipe.finder.min_confidence,
        also_from=recipe.finder.also_from,
        fallback=list(study.risks[-1].fallback),
        empty_frames=len(job.empty),
        probe=probe_box(
            frozen_trunk(job.trunk.spec, job.trunk.file, PLAIN), Proposer(job.head, job.head_file)
        ).tolist(),
        certificate=certificate,
    )
    images = {*cases.fingerprints, *(finders.empty.cases.fingerprints if finders.empty else ())}
    return FrozenFinder(card, (job.trunk.file, job.head_file), sorted(images))


def freeze(
    trainer: Trainer,
    final: Fitted,
    folds: list[Fitted],
    performance: Performance,
    about: Named,
    folder: Path,
    finder: FrozenFinder | None = None,
) -> ModelCard:
    cases, recipe, network, cutoff = trainer.cases, trainer.recipe, network_of(final), final.gate.cutoff
    card = ModelCard(
        about=about,
        classes=cases.classes,
        positive=cases.positive,
        wording=TierWords.taken_from(recipe.wording),
        inputs=Inputs(trained_on_boxes=trainer.needs_box, mask_cases=recipe.mask_cases, slides=recipe.slides),
        explain=recipe.explain,
        trunks=list(network.trunks),
        members=list(network.members),
        gate=Gate(enabled=recipe.policy.familiarity_gate, cutoff=cutoff, development_cutoff=cutoff),
        policy=final.decider.policy,
        policy_settings=StoredPolicySettings.taken_from(recipe.policy),
        seed=recipe.seed,
        reference=_reference(cases, recipe, final, folds),
        probe=_probe(network, trainer.runtime),
        precision=trainer.runtime.precision if trainer.runtime.on_cpu else "",
        provenance=_provenance(cases, recipe, performance),
        training_images=finder.images if finder else cases.fingerprints,
        finder=finder.card if finder else None,
    )
    weights = {trunk_file(index): file for index, file in enumerate(trunk_files(final))}
    weights |= {head_file(index): job.head_file for index, job in enumerate(final.jobs)}
    weights |= zip(FINDER_FILES, finder.files if finder else (), strict=False)
    write_folder(folder, card, weights, final.gate.familiarity)
    return card
