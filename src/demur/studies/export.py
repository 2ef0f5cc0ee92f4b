"""`demur export`: the graphs that `predict` runs and the decision that follows them, as ONNX files.

The decision is `model.decide` in operators, in double precision. No file is written unless the two agree.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from demur.arguments import command
from demur.data.case import View
from demur.data.crop import Crop
from demur.errors import DemurError, InputError, LimitError, option
from demur.files import write_atomic
from demur.io.images.crops import BLANK_SD, cut, log_aspect
from demur.io.phantoms import FIRST_SCANNER, phantom
from demur.model.cache import Cache
from demur.model.card import RESEARCH_NOTICE, Certificate, Finder
from demur.model.engine import dinov2
from demur.model.engine.graph import IR_VERSION, OPSETS, graph_file, onnx_runtime, with_weights
from demur.model.finder import LEAST_SIDE, MOST_LESIONS, PART_OF, SAME_LESION
from demur.model.folder import FINDER_FILES, head_file, trunk_file
from demur.model.loaded import predictor_of
from demur.model.predictor import Predictor
from demur.model.specs import FinderSpec, HeadSpec, TrunkSpec
from demur.options import ExportOptions
from demur.stats.familiarity import NO_LESION_LEEWAY
from demur.studies.folders import new_file
from demur.studies.output import Result

_TOLERANCE, _CHECKED_IMAGES, _TINY = 1e-3, 3, 1e-15

Operand = Any
"""The name of a value, or a constant. As in NumPy, a Python float is a double."""
Shape = Sequence[int | str]

_MAX_WEIGHT_BYTES = 2**31 - 2**26
"""An ONNX file is one protobuf message, which holds under 2 GiB. The rest is left for the graph."""


def _network(model: Predictor, spec: TrunkSpec | HeadSpec | FinderSpec, name: str) -> bytes:
    """One of the model's networks, with its weights. Formats 1 and 2 stored no graphs, so torch exports theirs."""
    file = model.path / name
    has_graph = graph_file(file).exists()
    if model.arithmetic == "int8" and isinstance(spec, TrunkSpec) and dinov2.suits(spec):
        return dinov2.build(spec, file, in_int8=True, exact=has_graph, portable=True)
    if has_graph:
        return with_weights(graph_file(file).read_bytes(), file)
    from demur.training.finder import FinderHead
    from demur.training.nets.heads import new_head
    from demur.training.nets.trunk import Trunk
    from demur.training.nets.weights import graph_of

    if isinstance(spec, TrunkSpec):
        return with_weights(graph_of(Trunk.load(spec, file), Cache()), file)
    return with_weights(graph_of(new_head(spec) if isinstance(spec, HeadSpec) else FinderHead(spec), Cache()), file)


def _typed(name: str, kind: type, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)


class Composer:
    """A graph under construction. One with an `outer` graph is the body of a `Scan` there."""

    def __init__(self, outer: "Composer | None" = None) -> None:
        self.graph = onnx.GraphProto(name="demur")
        self._root: Composer = outer._root if outer else self
        self._numbers, self._domains, self._weight_bytes = count(), {""}, 0

    def _new_name(self) -> str:
        return f"value{next(self._root._numbers)}"

    def _named(self, operand: Operand, name: str = "") -> str:
        if isinstance(operand, str):
            return operand
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name or self._new_name()))
        return str(self.graph.initializer[-1].name)

    def input(self, kind: type, shape: Shape, name: str = "", default: Operand = None) -> str:
        """With a `default`, a caller may leave it out."""
        self.graph.input.append(_typed(name or self._new_name(), kind, shape))
        return str(self.graph.input[-1].name) if default is None else self._named(default, name)

    def output(self, value: str, kind: type, shape: Shape, name: str = "") -> None:
        self.graph.output.append(_typed(name or self._new_name(), kind, shape))
        typed = value if kind is str else self.cast(value, kind)
        self.graph.node.append(helper.make_node("Identity", [typed], [self.graph.output[-1].name]))

    def several(self, outputs: int, operator: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node, and return the names of its outputs."""
        names = [self._new_name() for _ in range(outputs)]
        self.graph.node.append(helper.make_node(operator, list(map(self._named, operands)), names, **attributes))
        return names

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def cast(self, value: str, kind: type) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def reduce(self, how: str, value: str, *axes: int) -> str:
        return self(f"Reduce{how}", value, axes, keepdims=0)

    def include(self, model: bytes, *inputs: str) -> list[str]:
        """Add a whole model that reads `inputs`, and return the names of its outputs."""
        self._root._weight_bytes += len(model)
        if self._root._weight_bytes > _MAX_WEIGHT_BYTES:
            raise LimitError(
                f"This model has more than the {_MAX_WEIGHT_BYTES / 2**30:.2f} GiB of weights that one ONNX file has "
                "room for. Use the model folder as it is, or train fewer members or a smaller backbone."
            )
        part = onnx.compose.add_prefix_graph(onnx.load_from_string(model).graph, f"{self._new_name()}/", inplace=True)
        for source, own in zip(inputs, part.input, strict=True):
            self.graph.node.append(helper.make_node("Identity", [source], [own.name]))
        self.graph.node.extend(part.node)
        used = {name for node in part.node for name in node.input}
        self.graph.initializer.extend(own for own in part.initializer if own.name in used)
        self._root._domains |= {node.domain for node in part.node}
        return [own.name for own in part.output]

    def written(self, metadata: dict[str, str]) -> bytes:
        opsets = [helper.make_opsetid(domain, OPSETS[domain]) for domain in sorted(self._domains)]
        model = helper.make_model(self.graph, ir_version=IR_VERSION, opset_imports=opsets)
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())


def _features(graph: Composer, model: Predictor, spec: TrunkSpec, name: str, crop: str) -> str:
    """A trunk's features for one crop, rounded or pooled as `predict` keeps them."""
    (features,) = graph.include(_network(model, spec, name), graph("Unsqueeze", graph.cast(crop, np.float32), [0]))
    if spec.layers:
        return graph.cast(graph.cast(features, np.float16), np.float32)
    return graph("ReduceMean", features, [1, 2])


def _scores(graph: Composer, model: Predictor, crops: list[str], aspect: str) -> tuple[str, str]:
    """Logits and unfamiliarity. A `Scan` takes one image at a time, since int8 scales are found for each."""
    card, logits, embeddings = model.card, dict[int, str](), []
    for index, (spec, crop) in enumerate(zip(card.trunks, crops, strict=True)):
        members = {number: member for number, member in enumerate(card.members) if member.trunk == index}
        body = Composer(graph)
        features = _features(body, model, spec, trunk_file(index), body.input(np.uint8, spec.crop.shape))
        own_aspect = body("Unsqueeze", body.input(np.float32, []), [0])
        body.output(body.reduce("Mean", features, 0, 1, 2), np.float32, [spec.channels])
        for number, member in members.items():
            (scores,) = body.include(_network(model, member.head, head_file(number)), features, own_aspect)
            body.output(body("Squeeze", scores, [0]), np.float32, [max(member.head.passes, 1), member.head.classes])
        views = [crop, graph("Gather", crop, np.arange(spec.crop.size)[::-1], axis=2)][: len(member.views)]
        images, aspects = graph("Concat", *views, axis=0), graph("Tile", aspect, [len(views)])
        scanned = graph.several(1 + len(members), "Scan", images, aspects, body=body.graph, num_scan_inputs=2)
        means = [graph("Mean", *graph.several(len(views), "Split", own, num_outputs=len(views))) for own in scanned]
        embeddings.append(means[0])
        logits.update(zip(members, means[1:], strict=True))
    embedding = embeddings[0]
    if card.members[0].head.kind == "pooled":
        embedding = graph("LayerNormalization", embedding, np.ones(card.trunks[0].channels, np.float32))
    whitened = graph("MatMul", graph("Sub", embedding, model.familiarity.mean), model.familiarity.whitening)
    joined = graph("Concat", *(logits[number] for number in sorted(logits)), axis=1)
    return graph.cast(joined, float), graph.cast(graph.reduce("L2", whitened, 1), float)


def _entropy(graph: Composer, probability: str) -> str:
    sides = probability, graph("Sub", 1.0, probability)
    return graph("Neg", graph("Add", *(graph("Mul", p, graph("Log", graph("Max", p, _TINY))) for p in sides)))


def _is_blank(graph: Composer, crop: str) -> str:
    """By the caller's `contrast`, or else by the crop's own, which resizing and autocontrast have changed."""
    contrast = graph.input(float, ["contrasts"], "contrast", default=[-1.0])
    grey = graph("ReduceMean", graph.cast(crop, float), [3])
    deviations = graph("Sub", grey, graph("ReduceMean", grey, [1, 2]))
    own = graph("Sqrt", graph.reduce("Mean", graph("Mul", deviations, deviations), 1, 2, 3))
    return graph("Less", graph("Where", graph("Less", contrast, 0.0), own, contrast), BLANK_SD)


def _decide(
    graph: Composer, model: Predictor, certificate: Certificate, logits: str, unfamiliarity: str, unsure: Any
) -> list[str]:
    """Members' probabilities, probability, mutual information, tier and reason, under one certificate."""
    card, policy, gate = model.card, certificate.policy, certificate.gate.limit
    passes = [max(member.head.passes, 1) for member in card.members]
    scale = np.repeat([own.scale for own in certificate.calibrations], passes, axis=0)
    bias = np.repeat([own.bias for own in certificate.calibrations], passes, axis=0)
    classes = graph("Softmax", graph("Add", graph("Mul", logits, scale), bias))
    positives = graph("Gather", classes, [card.classes.index(name) for name in card.positive], axis=2)
    members = graph("Min", graph.reduce("Sum", positives, 2), 1.0)
    probability = graph.reduce("Mean", members, 1)
    information = graph("Sub", _entropy(graph, probability), graph.reduce("Mean", _entropy(graph, members), 1))
    information = graph("Max", information, 0.0)
    if site := certificate.site_map:
        clipped = graph("Clip", probability, _TINY, 1 - _TINY)
        log_odds = graph("Log", graph("Div", clipped, graph("Sub", 1.0, clipped)))
        mapped = graph("Add", graph("Mul", log_odds, site.slope), site.intercept)
        probability = graph("Div", 1.0, graph("Add", 1.0, graph("Exp", graph("Neg", mapped))))

    def compared(value: str, operator: str, limit: float | None) -> Any:
        return False if limit is None else graph(operator, value, limit)

    low, high = policy.rule_out.threshold, policy.rule_in.threshold
    between = [["tier_closed" if threshold is None else "gray_zone"] for threshold in (low, high)]
    tier: Any = ["review"]
    reason = graph("Where", graph("Less", probability, 0.5), *between)
    for applies, new_tier, new_reason in (  # The last that applies is the answer.
        (compared(probability, "Less", low), "rule_out", ""),
        (compared(probability, "GreaterOrEqual", high), "rule_in", ""),
        (compared(information, "Greater", policy.max_mutual_information), "review", "disagreement"),
        (compared(unfamiliarity, "Greater", gate), "review", "unfamiliar"),
        (unsure, "review", "no_lesion_found"),
        (compared(unfamiliarity, "Greater", gate and NO_LESION_LEEWAY * gate), "review", "unfamiliar"),
        (not certificate.in_force, "review", "no_certificate"),
    ):
        tier, reason = graph("Where", applies, [new_tier], tier), graph("Where", applies, [new_reason], reason)
    return [members, probability, information, tier, reason]


def _crop_names(model: Predictor) -> dict[Crop, str]:
    crops = dict.fromkeys(model.scorer.crops)
    return {crop: f"crop_{number}" if number > 1 else "crop" for number, crop in enumerate(crops, 1)}


def _certificates(model: Predictor) -> dict[str, Certificate]:
    """By the name of the metadata that states each one's policy."""
    usual = {"policy": model.certificate_for("image", "given" if model.card.inputs.trained_on_boxes else "none")}
    return usual | ({"found_policy": model.certificate_for("image", "found")} if model.finder else {})


def _metadata(model: Predictor) -> dict[str, str]:
    card = model.card
    preprocessing = {
        "crops": {name: crop.model_dump() for crop, name in _crop_names(model).items()},
        "frame": card.finder and card.finder.trunk.crop.model_dump(),
        "needs_box": card.inputs.trained_on_boxes,
        "pixels": "uint8, (batch, size, size, channels): one channel if grayscale, else RGB",
        "resize": "stretch is Lanczos; letterbox is bilinear, centred on black",
        "autocontrast": "1% cut off at each end, before resizing",
        "log_aspect": "float32, (batch,): ln(height / width) of the box without its margin",
    }
    described = {"format": 1, "classes": card.classes, "positive": card.positive, "preprocessing": preprocessing}
    described |= {"precision": model.arithmetic, "wording": card.wording.model_dump()}
    for name, certificate in _certificates(model).items():
        described[name] = certificate.policy.model_dump() | {"max_unfamiliarity": certificate.gate.limit}
    return {name: json.dumps(value) for name, value in described.items()} | {"notice": RESEARCH_NOTICE}


def _classifier(model: Predictor) -> bytes:
    graph, names, certificates = Composer(), _crop_names(model), _certificates(model)
    for crop, name in names.items():
        graph.input(np.uint8, ["batch", *crop.shape], name)
    aspect = graph.input(np.float32, ["batch"], "log_aspect")
    logits, unfamiliarity = _scores(graph, model, [names[crop] for crop in model.scorer.crops], aspect)
    answers = _decide(graph, model, certificates["policy"], logits, unfamiliarity, unsure=False)
    if finder := model.card.finder:
        confidence = graph.input(float, ["boxes"], "box_confidence", default=[-1.0])
        of_frame = graph("Max", graph.input(float, ["frames"], "frame_confidence", default=[0.0]), confidence)
        believed, certificate = logits, certificates["found_policy"]
        if certificate.fallback is not None:
            share = graph("Unsqueeze", confidence, [1, 2])
            doubt = graph("Mul", graph("Sub", 1.0, share), certificate.fallback)
            believed = graph("Add", graph("Mul", share, logits), doubt)
        unsure = graph("Less", of_frame, finder.min_confidence)
        found = _decide(graph, model, certificate, believed, unfamiliarity, unsure)
        is_given = graph("Less", confidence, 0.0)
        conditions = [graph("Unsqueeze", is_given, [1]), *[is_given] * 4]
        answers = [graph("Where", *choice) for choice in zip(conditions, answers, found, strict=True)]
    members, probability, information, tier, reason = answers
    blank = _is_blank(graph, "crop")
    total = graph("Sum", probability, unfamiliarity, graph.cast(aspect, float))
    unreadable = graph("IsNaN", graph.cast(total, np.float32))
    unscored = graph("Or", blank, unreadable)
    members = graph("Where", graph("Unsqueeze", unscored, [1]), np.nan, members)
    graph.output(members, np.float32, ["batch", "members"], "member_probabilities")
    scores = {"probability": probability, "mutual_information": information, "unfamiliarity": unfamiliarity}
    for name, score in scores.items():
        graph.output(graph("Where", unscored, np.nan, score), np.float32, ["batch"], name)
    graph.output(graph("Where", unscored, ["review"], tier), str, ["batch"], "tier")
    reason = graph("Where", unreadable, ["unreadable"], graph("Where", blank, ["blank"], reason))
    graph.output(reason, str, ["batch"], "reason")
    return graph.written(_metadata(model))


def _lesions(graph: Composer, belief: str, boxes: str) -> tuple[str, str]:
    """`finder.lesions_from` in operators: boxes in shares of the frame, and confidences, which are 0 for no lesion."""

    def area(low: str, high: str, least: float) -> str:
        sides = graph("Max", graph("Sub", high, low), least)
        return graph("Mul", graph("Gather", sides, 0, axis=-1), graph("Gather", sides, 1, axis=-1))

    low, high = graph.several(2, "Split", boxes, axis=1, num_outputs=2)
    areas = area(low, high, 1e-6)
    other_low, other_high, other_areas = (graph("Unsqueeze", own, [1]) for own in (low, high, areas))
    common = area(graph("Max", other_low, low), graph("Min", other_high, high), 0.0)
    overlap = graph("Div", common, graph("Sub", graph("Add", other_areas, areas), common))
    itself = graph.cast(graph("EyeLike", common), bool)
    alike = graph("Or", graph("GreaterOrEqual", overlap, SAME_LESION), itself)
    taken = graph("Or", alike, graph("GreaterOrEqual", common, graph("Mul", PART_OF, graph("Min", other_areas, areas))))
    alike, left, rows = graph.cast(alike, float), graph("Add", belief, 1e-12), []
    for _ in range(MOST_LESIONS):
        _, best = graph.several(2, "TopK", graph("Mul", left, graph("MatMul", left, alike)), [1])
        best = graph("Reshape", best, [1])
        rows.append(graph("Mul", left, graph("Gather", alike, best)))
        left = graph("Where", graph("Gather", taken, best), 0.0, left)
    weights = graph("Concat", *rows, axis=0)
    means = graph("Div", graph("MatMul", weights, boxes), graph("ReduceSum", weights, [1]))
    confidence, order = graph.several(2, "TopK", graph.reduce("Sum", weights, 1), [MOST_LESIONS])
    return graph("Gather", means, order), confidence


def _finder(model: Predictor, finder: Finder) -> bytes:
    """From one frame to the boxes that `predict` scores, in whole pixels."""
    graph = Composer()
    frame, size = graph.input(np.uint8, finder.trunk.crop.shape, "frame"), graph.input(float, [2], "frame_size")
    features = _features(graph, model, finder.trunk, FINDER_FILES[0], frame)
    belief, proposals = graph.include(_network(model, finder.head, FINDER_FILES[1]), features)
    boxes, confidence = _lesions(graph, graph.cast(belief, float), graph.cast(graph("Squeeze", proposals, [0]), float))
    edges = graph("Round", graph("Mul", boxes, graph("Tile", size, [2])))
    low, high = graph.several(2, "Split", edges, axis=1, num_outputs=2)
    low = graph("Max", graph("Min", low, graph("Sub", size, float(LEAST_SIDE))), 0.0)
    high = graph("Min", graph("Max", high, graph("Add", low, float(LEAST_SIDE))), size)
    is_best = np.arange(MOST_LESIONS) == 0
    likely = graph("Or", is_best, graph("GreaterOrEqual", confidence, max(finder.also_from, _TINY)))
    total = graph("ReduceSum", graph("Where", likely, confidence, 0.0))
    kept = graph("Or", is_best, graph("And", likely, graph("GreaterOrEqual", total, finder.min_confidence)))
    graph.output(graph("Compress", graph("Concat", low, high, axis=1), kept, axis=0), float, ["lesions", 4], "boxes")
    graph.output(graph("Compress", confidence, kept), float, ["lesions"], "box_confidence")
    graph.output(total, float, [1], "frame_confidence")
    return graph.written(_metadata(model))


def _largest_difference(model: Predictor, files: list[bytes]) -> float:
    """Between the files and the model, over every output, on generated pictures. Another tier counts as 1."""
    quiet = onnx_runtime().SessionOptions()
    quiet.log_severity_level = 3
    classifier, *finders = (onnx_runtime().InferenceSession(own, quiet, ["CPUExecutionProvider"]) for own in files)
    rng, gaps = np.random.default_rng(0), []
    for number in range(_CHECKED_IMAGES):
        image, box = phantom(rng, bool(number % 2), FIRST_SCANNER)
        image, usual = image.convert("RGB"), box if model.card.inputs.trained_on_boxes else None
        for given in [usual, None] if finders else [usual]:
            (case,) = model.score([[View(Path("phantom"), box=given, picture=image)]], on_workers=False)
            if case.check.status:
                continue
            best, inputs = case.instances[0], {"contrast": np.array([np.inf])}
            cropped = best.view.box if best.view and best.view.box else case.check.views[0].box
            assert cropped is not None
            if model.card.finder and given is None:
                frame = {
                    "frame": cut(image, box, model.card.finder.trunk.crop),
                    "frame_size": np.array(image.size, float),
                }
                boxes, confidence, total = finders[0].run(None, frame)
                gaps.append(np.abs(np.c_[boxes, confidence] - [*cropped, best.confidence]).max(axis=1).min())
                inputs |= {"box_confidence": np.array([best.confidence]), "frame_confidence": total}
            inputs |= {name: cut(image, cropped, crop)[None] for crop, name in _crop_names(model).items()}
            aspect = np.array([log_aspect(cropped)], np.float32)
            *scores, tier, reason = classifier.run(None, inputs | {"log_aspect": aspect})
            own = model.decide([replace(case, instances=[best], embeddings=case.embeddings[:1])])
            expected = own.members, own.probability, own.mutual_information, own.unfamiliarity
            gaps += [np.max(abs(got - want) / want.clip(1)) for got, want in zip(scores, expected, strict=True)]
            gaps.append((tier[0], reason[0]) != (own.tier[0], own.reason[0]))
    return float(np.max(gaps))


@command(ExportOptions)
def export(options: ExportOptions) -> Result:
    """Write `out`, and any finder beside it, but only if ONNX Runtime gives the model's own answers with them."""
    model = predictor_of(options.model, "cpu", options.precision, each_has_lesion=options.each_has_lesion)
    card, paths = model.card, [new_file(options.out, [model.path], options.force)]
    if model.bags or card.clinical_inputs:
        raise InputError(
            "An exported file takes one picture, so it can't hold a model of slides or of clinical inputs."
        )
    if card.finder:
        paths.append(new_file(paths[0].with_suffix(".finder.onnx"), [model.path], options.force))
    if model.arithmetic == "bf16":
        model = model.in_precision("fp32")
    if any(own.policy.min_size_mm for own in _certificates(model).values()):
        raise InputError(
            "An exported file sees no lesion's size, and this model's rule-in holds only with its size limit. Adapt it "
            f"with {option('overrides', {'policy.rule_in.min_size_mm': 0})}, and export that model."
        )
    files = [_classifier(model), *([_finder(model, card.finder)] if card.finder else [])]
    difference = _largest_difference(model, files)
    if not difference <= _TOLERANCE:
        raise DemurError(f"The ONNX graph differs from the model by {difference:.3g}, so it was not written.")
    for path, content in zip(paths, files, strict=True):
        write_atomic(path, content)
    closed = [own.scope for own in _certificates(model).values() if not own.in_force]
    summary = [f"This model has no certificate for {scope}, so the file sends those to review." for scope in closed]
    if card.withholds_rule_in and not options.each_has_lesion:
        summary.append(
            f"The file rules in no found box. If each frame shows a lesion, add {option('each_has_lesion', True)}."
        )
    summary.append(f"Checked against the model in {model.arithmetic}: the largest difference is {difference:.1e}.")
    summary += [f"ONNX: {path}" for path in paths]
    return Result(paths[0], [*model.notices, *summary], {"difference": difference})
