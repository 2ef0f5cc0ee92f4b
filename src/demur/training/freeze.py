"""Turn the final model's members and its cross-validations into a model folder."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demur import __version__
from demur.data.checked import CheckedCohort
from demur.data.crop import Crop
from demur.data.performance import Performance
from demur.data.policy import Gate
from demur.data.recipe import Recipe
from demur.model.card import Certificate, Finder, Inputs, ModelCard, Named, Provenance, Source, now
from demur.model.folder import head_file, probe_logits, trunk_file, write_folder
from demur.model.networks import StoredNetwork
from demur.model.runtime import INT8, PLAIN, Runtime
from demur.model.scoring import Scorer
from demur.model.specs import Probe, TrunkSpec
from demur.training.crossval import CrossValidation, Fitted
from demur.training.jobs import MemberJob, member_of
from demur.training.members import Trainer


class FrozenFinder(NamedTuple):
    """`files` are by their names in a model folder. `images` are all that it or its thresholds learned from."""

    card: Finder
    files: Mapping[str, Path]
    images: Sequence[str]


class Networks(NamedTuple):
    """A study's final members, what they take, and the arithmetic that they were scored in."""

    stored: StoredNetwork
    inputs: Inputs
    runtime: Runtime
    finder: FrozenFinder | None = None


def network_of(jobs: Sequence[MemberJob]) -> StoredNetwork:
    """Heads on one frozen trunk share it; each fine-tuned member brings its own."""
    trunks: dict[tuple[Path, Crop], TrunkSpec] = {(job.trunk_file, job.trunk.spec.crop): job.trunk.spec for job in jobs}
    members = [member_of(job, list(trunks).index((job.trunk_file, job.trunk.spec.crop))) for job in jobs]
    return StoredNetwork(list(trunks.values()), [file for file, _ in trunks], members, [job.head_file for job in jobs])


def inputs_of(trainer: Trainer) -> Inputs:
    recipe = trainer.recipe
    return Inputs(
        trained_on_boxes=trainer.needs_box, mask_cases=recipe.mask_cases, slides=recipe.slides, expects=recipe.expects
    )


def certificate_of(
    study: CrossValidation, recipe: Recipe, performance: Performance, label_sources: list[str]
) -> Certificate:
    final, fallback = study.final, study.final.decider.calibration.fallback
    gate = Gate(enabled=recipe.policy.familiarity_gate, cutoff=final.cutoff, development_cutoff=final.cutoff)
    return Certificate(
        scope=study.scope,
        created=now(),
        calibrations=list(final.decider.calibration.scalings),
        fallback=None if fallback is None else list(fallback),
        covariates=final.decider.calibration.covariates,
        gate=gate.for_bags_of([own.tiles for own in final.scores.values()]),
        policy=final.decider.policy.model_copy(update={"label_sources": label_sources}),
        settings=recipe.policy,
        reference=study.reference(recipe.protocol),
        performance=performance,
    )


def _probe(network: StoredNetwork, runtime: Runtime) -> Probe:
    """A model of features has no trunk to give a picture to."""

    def logits_in(own: Runtime) -> list[list[float]]:
        logits: list[list[float]] = probe_logits(Scorer.of(network, [""] * len(network.trunks), own)).tolist()
        return logits

    if not network.trunks:
        return Probe(logits=[])
    return Probe(logits=logits_in(PLAIN), int8_logits=logits_in(INT8) if runtime == INT8 else None)


def _provenance(cases: CheckedCohort, recipe: Recipe, sources: list[Source], more_images: Sequence[str]) -> Provenance:
    without_paths = {
        "weights": Path(recipe.weights).name,
        "more_crops": [crop.model_dump() for crop in recipe.crops[1:]],
    }
    libraries = {name: version(name) for name in ("torch", "timm", "onnxruntime", "pillow", "numpy")}
    return Provenance(
        versions={"demur": __version__} | libraries,
        recipe=recipe.model_dump(mode="json") | without_paths,
        cases=len(cases),
        patients=int(cases.patients.independent.sum()),
        class_counts={name: int(np.sum(cases.cohort.cases.label == name)) for name in cases.classes},
        trained_on=sources,
        images=sorted({*cases.fingerprints, *more_images}),
    )


def freeze(
    cases: CheckedCohort,
    recipe: Recipe,
    networks: Networks,
    final: Fitted,
    certificates: list[Certificate],
    about: Named,
    sources: list[Source],
    folder: Path,
    more_images: Sequence[str] = (),
) -> ModelCard:
    """`more_images` are the hashes of pictures that helped to set thresholds, and trained no network."""
    network, inputs, runtime, finder = networks
    card = ModelCard(
        about=about,
        classes=cases.classes,
        positive=cases.positive,
        wording=recipe.wording,
        inputs=inputs,
        explain=recipe.explain,
        seed=recipe.seed,
        device="cpu" if runtime.on_cpu else "auto",
        trunks=list(network.trunks),
        members=list(network.members),
        finder=finder.card if finder else None,
        probe=_probe(network, runtime),
        certificates=certificates,
        provenance=_provenance(cases, recipe, sources, [*more_images, *(finder.images if finder else ())]),
    )
    weights = {trunk_file(index): file for index, file in enumerate(network.trunk_files)}
    weights |= {head_file(index): file for index, file in enumerate(network.head_files)}
    write_folder(folder, card, weights | dict(finder.files if finder else {}), final.distance.familiarity)
    return card
