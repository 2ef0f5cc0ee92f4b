// One prediction, in plain words and figures.

import { download, element, percent } from "./dom.js";

const SIGNS = { rule_out: "▼", review: "◆", rule_in: "▲" };
const REASONS = {
  gray_zone: "The probability lies between the thresholds.",
  tier_closed: "There was too little evidence to open the tier on this side.",
  disagreement: "The ensemble's members disagree.",
  unfamiliar: "The image is unlike those that the model was trained on.",
  blank: "The image is blank.",
  no_box: "There is no box round the lesion, and the thresholds say nothing of whole frames.",
  no_lesion_found: "No lesion was found. That does not rule one out: draw a box if you see one.",
};
const DOUBTS = { unfamiliar: " Do not rely on it for an unfamiliar image.", no_box: " Do not rely on it without a box.", no_lesion_found: " It is only for a guess at a box. Do not rely on it." };
const BEFORE_ADAPTATION = "The members are shown before this site's recalibration, so the probability is not their mean.";
const DECIDED = {
  rule_out: "The probability is below the rule-out threshold.",
  rule_in: "The probability is at or above the rule-in threshold.",
};

export const tierName = (model, tier) => `${SIGNS[tier]} ${model.wording[tier]}`;
export const reasonText = (result) => DECIDED[result.tier] ?? REASONS[result.reason] ?? result.reason;

// The recipe's word, such as "malignant", only glosses the usual coding of 1 as positive.
export function className(model, name) {
  const glossed = model.wording.positive && model.positive.join() === "1" && ["0", "1"].includes(name);
  return glossed ? `${name} (${name === "1" ? "" : "not "}${model.wording.positive})` : name;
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

export function figures(pairs) {
  const tiles = pairs.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  return element("dl", { className: "figures" }, tiles);
}

function explanation({ crop, heat }) {
  const map = element("img", { src: heat, alt: "Grad-CAM", style: { opacity: 0.45 } });
  const slider = element("input", { type: "range", min: 0, max: 100, value: 45 });
  slider.oninput = () => (map.style.opacity = slider.value / 100);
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
  const positive = model.positive.map((name) => className(model, name)).join(" or ");
  const doubt = DOUBTS[result.reason] ?? "";
  const limit = model.gate.enabled ? ` of ${model.gate.cutoff.toFixed(2)}` : "";
  return [
    element("h2", {}, `Probability of ${positive}`),
    element("span", { className: "big" }, percent(result.probability)),
    element("span", { className: "muted" }, `Predicted class: ${className(model, result.predicted_class)}.${doubt}`),
    scale(model, result.probability),
    members(result),
    model.adapted ? element("p", { className: "muted" }, BEFORE_ADAPTATION) : "",
    element("h2", {}, "Uncertainty"),
    figures([
      ["Mutual information", result.mutual_information.toPrecision(2)],
      ["Variance", result.variance.toPrecision(2)],
      [limit ? "Unfamiliarity, of limit" : "Unfamiliarity", result.unfamiliarity.toFixed(2) + limit],
    ]),
  ];
}

// A found box has thresholds, a gate and a site map of its own.
const underItsCertificate = (model, result) => (model.found_boxes && result.box_confidence !== null ? { ...model, ...model.found_boxes } : model);

export function showMessage(panel, text) {
  panel.replaceChildren(element("p", { className: "muted" }, text));
}

export function showResult(panel, model, result) {
  const { explanation: maps, ...fields } = result;
  const record = JSON.stringify({ ...fields, model: model.id }, null, 1);
  const save = () => download(`${result.id}.json`, record, "application/json");
  panel.replaceChildren(
    element(
      "div",
      { className: `tier ${result.tier}` },
      element("strong", {}, tierName(model, result.tier)),
      element("p", {}, reasonText(result)),
    ),
    ...result.notices.map((notice) => element("p", { className: "note" }, notice)),
    ...(result.probability === null ? [] : scores(underItsCertificate(model, result), result)),
    ...(maps ? [element("h2", {}, "Grad-CAM"), explanation(maps)] : []),
    element("p", {}, element("button", { onclick: save }, "Download JSON")),
  );
}
