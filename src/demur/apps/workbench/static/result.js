// One answer, in plain words and figures.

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

const PROVISIONAL = "The model has no certificate for exams, so this tier promises nothing and is never sent.";

export const tierName = (model, tier, provisional) =>
  `${SIGNS[tier]} ${provisional && tier !== "review" ? "Provisional: " : ""}${model.wording[tier]}`;
const reasonText = (model, { tier, reason }) =>
  DECIDED[tier] ?? `Reason for review: ${model.reasons[reason] ?? reason}.${ADVICE[reason] ?? ""}`;
export const className = (model, name) => (Object.hasOwn(model.class_names, name) ? model.class_names[name] : name);
export const hasProbability = (result) => result.probability !== null;
export const sizeText = (lesion) => (lesion.size_mm ? `${lesion.size_mm.toFixed(1)} mm` : "");

// The boxes on one view that the model found. Sent back unasked, one would pass for a person's, and get their thresholds.
export function foundBoxes({ answer, lesions }, view) {
  if (answer?.boxes !== "found") return [];
  const name = (lesion, at) => [lesions.length > 1 && at + 1, sizeText(lesion)].filter(Boolean).join(": ");
  return lesions.flatMap((lesion, at) =>
    lesion.sightings.filter((own) => own.view === view).map((own) => ({ ...own, text: name(lesion, at) })),
  );
}

// `show(sighting)` brings a lesion's key frame into the viewer.
export function lesionList(lesions, show) {
  const line = (lesion, at) => {
    const about = [sizeText(lesion) || "size unknown", lesion.probability !== null && percent(lesion.probability)];
    return button(`Lesion ${at + 1}: ${about.filter(Boolean).join(", ")}`, () => show(lesion.sightings[0]));
  };
  return lesions.length > 0 && [heading("Lesions"), element("div", { className: "group wraps" }, lesions.map(line))];
}

const along = (share) => `${100 * share}%`;

function scale({ thresholds, probability }) {
  const parts = ["rule_out", "rule_in"].flatMap((tier) => {
    const threshold = thresholds[tier];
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

function topTile({ picture, place }) {
  return element("figure", {}, element("img", { src: picture, alt: "A top tile" }), element("figcaption", {}, place));
}

// A slide comes with `tiles`, and its map is of the positive class.
function explanation({ crop, heat, tiles }) {
  const meaning = tiles
    ? "Yellow tiles speak for the positive class."
    : "Bright areas pushed toward the predicted class.";
  const map = element("img", { src: heat, alt: "Heat map", style: { opacity: 0.45 } });
  const slider = element("input", { type: "range", min: 0, max: 100, value: 45 });
  slider.oninput = () => map.style.setProperty("opacity", slider.value / 100);
  return element(
    "div",
    { className: tiles ? "explanation slide" : "explanation" },
    element("div", { className: "layers" }, element("img", { src: crop, alt: "The crop that the model saw" }), map),
    element(
      "div",
      {},
      element("p", { className: "muted" }, `${meaning} The map is qualitative.`),
      element("label", { className: "slider" }, "Opacity", slider),
    ),
    tiles && element("div", { className: "tiles" }, tiles.map(topTile)),
  );
}

function scores(model, result) {
  const limit = result.gate === null ? "" : ` (limit ${result.gate.toFixed(2)})`;
  const unfamiliarity = [`Unfamiliarity${limit}`, result.unfamiliarity?.toFixed(2)];
  if (!hasProbability(result)) {
    const why = note("No probability is shown, as the model's would mean nothing here.");
    return [why, result.reason === "unfamiliar" && figures([unfamiliarity])];
  }
  return [
    heading(`Probability of ${model.positive.map((name) => className(model, name)).join(" or ")}`),
    element("span", { className: "big" }, percent(result.probability)),
    element("span", { className: "muted" }, `Predicted class: ${className(model, result.predicted_class)}.`),
    scale(result),
    members(result),
    result.adapted && muted(BEFORE_ADAPTATION),
    heading("Uncertainty"),
    figures([
      ["Mutual information", result.mutual_information.toPrecision(2)],
      ["Variance", result.variance.toPrecision(2)],
      unfamiliarity,
    ]),
  ];
}

export function showHeadline(node, kind, title, text) {
  node.className = `tier ${kind}`;
  fill(node, element("strong", {}, title), element("p", {}, text));
}

export function showTier(node, model, result) {
  const text = result.provisional && result.tier !== "review" ? PROVISIONAL : reasonText(model, result);
  showHeadline(node, result.tier, tierName(model, result.tier, result.provisional), text);
  if (hasProbability(result)) node.firstElementChild.append(element("span", {}, percent(result.probability)));
}

function gradCam(explain) {
  const place = element("div");
  const show = async () => {
    fill(place, muted("Working…"));
    const maps = await explain().catch((error) => fill(place, note(error.message)));
    if (maps !== undefined) fill(place, maps ? explanation(maps) : muted("There is no map for this case."));
    if (maps?.tiles) place.scrollIntoView();
  };
  place.append(button("Show what it looked at", show));
  return place;
}

// `explain()` fetches the Grad-CAM maps.
export function resultDetails(model, result, explain) {
  const { notices, provisional } = result;
  const save = () => download(`${result.id}.json`, JSON.stringify(result, null, 1), "application/json");
  const frame = result.box_frame ?? result.frame ?? null;
  return [
    notices.map(note),
    provisional && result.tier === "review" && note("The thresholds are provisional: exams have no certificate."),
    scores(model, result),
    muted(`Answered by ${model.name} (${result.model.slice(0, 8)})${frame === null ? "" : `, for frame ${frame}`}.`),
    element(
      "div",
      { className: "group wraps" },
      hasProbability(result) && gradCam(explain),
      button("Download JSON", save),
    ),
  ];
}
