// One answer, in plain words and figures.

import { EDGES } from "./api.js";
import { button, download, element, figures, fill, heading, muted, note, percent } from "./dom.js";

const SIGNS = { rule_out: "▼", review: "◆", rule_in: "▲" };
const ADVICE = {
  no_lesion_found: " That does not rule one out: draw a box if you see one.",
  doppler: " The model can't judge colour flow, so use a B-mode image of the lesion.",
  wrong_exam: " By its header, this is not the kind of exam that the model is for.",
};
const BEFORE_ADAPTATION =
  "The members are shown before this site's recalibration, so the probability is not their mean.";
const DECIDED = {
  rule_out: "The probability is below the rule-out threshold.",
  rule_in: "The probability is at or above the rule-in threshold.",
};

export const tierName = (model, tier) => `${SIGNS[tier]} ${model.wording[tier]}`;
const reasonText = (model, { tier, reason }) =>
  DECIDED[tier] ?? `Reason for review: ${model.reasons[reason] ?? reason}.${ADVICE[reason] ?? ""}`;
export const className = (model, name) => (Object.hasOwn(model.class_names, name) ? model.class_names[name] : name);
export const hasProbability = (model, result) =>
  result.probability !== null && !model.gate_reasons.includes(result.reason);

// A found box is only shown. Sent back unasked, it would pass for a person's, and get their thresholds.
export function foundBox(result) {
  return result?.box_source === "found"
    ? { box: EDGES.map((edge) => result[edge]), frame: result.box_frame, found: true }
    : null;
}

const along = (share) => `${100 * share}%`;

function scale(model, probability) {
  const parts = ["rule_out", "rule_in"].flatMap((tier) => {
    const { threshold } = model.policy[tier];
    if (threshold === null) return [];
    const [from, to] = tier === "rule_out" ? [0, threshold] : [threshold, 1];
    const words = `${tier === "rule_out" ? "Rule out below" : "Rule in from"} ${percent(threshold)}`;
    return [
      element("div", { className: `zone ${tier}`, style: { left: along(from), width: along(to - from) } }),
      element(
        "div",
        { className: `mark ${tier}`, style: { left: along(threshold), "--shift": along(-threshold) } },
        element("span", {}, words),
      ),
    ];
  });
  const needle = element("div", { className: "needle", ariaHidden: "true", style: { left: along(probability) } }, "▼");
  return element("div", { className: "scale" }, parts, needle);
}

function members(result) {
  const rows = Object.keys(result)
    .filter((name) => /^member_\d+$/.test(name))
    .flatMap((name) => [
      element("span", {}, name.replace("member_", "Member ")),
      element("div", { className: "track" }, element("div", { style: { width: along(result[name]) } })),
      element("b", {}, percent(result[name])),
    ]);
  return element("div", { className: "members" }, rows);
}

function explanation({ crop, heat }) {
  const map = element("img", { src: heat, alt: "Grad-CAM", style: { opacity: 0.45 } });
  const slider = element("input", { type: "range", min: 0, max: 100, value: 45 });
  slider.oninput = () => map.style.setProperty("opacity", slider.value / 100);
  return element(
    "div",
    { className: "explanation" },
    element("div", { className: "layers" }, element("img", { src: crop, alt: "The crop that the model saw" }), map),
    element(
      "div",
      {},
      element("p", { className: "muted" }, "Bright areas pushed toward the predicted class. The map is qualitative."),
      element("label", { className: "slider" }, "Opacity", slider),
    ),
  );
}

function scores(model, result) {
  const limit = model.gate.enabled ? ` (limit ${model.gate.cutoff.toFixed(2)})` : "";
  const unfamiliarity = [`Unfamiliarity${limit}`, result.unfamiliarity?.toFixed(2)];
  if (!hasProbability(model, result)) {
    const why = note("No probability is shown, as the model's would mean nothing for this image.");
    return [why, result.reason === "unfamiliar" && figures([unfamiliarity])];
  }
  return [
    heading(`Probability of ${model.positive.map((name) => className(model, name)).join(" or ")}`),
    element("span", { className: "big" }, percent(result.probability)),
    element("span", { className: "muted" }, `Predicted class: ${className(model, result.predicted_class)}.`),
    scale(model, result.probability),
    members(result),
    model.adapted && muted(BEFORE_ADAPTATION),
    heading("Uncertainty"),
    figures([
      ["Mutual information", result.mutual_information.toPrecision(2)],
      ["Variance", result.variance.toPrecision(2)],
      unfamiliarity,
    ]),
  ];
}

// A found box has thresholds, a gate and a site map of its own.
function underItsCertificate(model, result) {
  return model.found_boxes && (result.box_confidence ?? null) !== null ? { ...model, ...model.found_boxes } : model;
}

export function showHeadline(node, kind, title, text) {
  node.className = `tier ${kind}`;
  fill(node, element("strong", {}, title), element("p", {}, text));
}

export function showTier(node, model, result) {
  showHeadline(node, result.tier, tierName(model, result.tier), reasonText(model, result));
  if (hasProbability(model, result)) node.firstElementChild.append(element("span", {}, percent(result.probability)));
}

function gradCam(explain) {
  const place = element("div");
  const show = async () => {
    fill(place, muted("Working…"));
    const maps = await explain().catch((error) => fill(place, note(error.message)));
    if (maps !== undefined) fill(place, maps ? explanation(maps) : muted("There is no map for this case."));
  };
  place.append(button("Show what it looked at", show));
  return place;
}

// `explain()` fetches the Grad-CAM maps.
export function resultDetails(model, result, explain) {
  const { explanation: _, ...fields } = result;
  const save = () => download(`${result.id}.json`, JSON.stringify(fields, null, 1), "application/json");
  const frame = result.box_frame ?? result.frame ?? null;
  return [
    result.notices.map(note),
    result.size_mm > 0 && figures([["Longest side of the box", `${result.size_mm.toFixed(1)} mm`]]),
    result.probability !== null && scores(underItsCertificate(model, result), result),
    muted(`Answered by ${model.name} (${result.model.slice(0, 8)})${frame === null ? "" : `, for frame ${frame}`}.`),
    element(
      "div",
      { className: "group wraps" },
      hasProbability(model, result) && gradCam(explain),
      button("Download JSON", save),
    ),
  ];
}
