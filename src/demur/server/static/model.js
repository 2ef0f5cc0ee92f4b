// The page about the model.

import { byId, element, percent } from "./dom.js";
import { figures, tierName } from "./result.js";

const METRICS = { auroc: "AUROC", average_precision: "Average precision", ece: "ECE", brier: "Brier score" };
const TARGETS = { sensitivity: "sensitivity", specificity: "specificity", npv: "NPV", ppv: "PPV" };

const exactly = (share) => `${Number((100 * share).toFixed(4))}%`;
const card = (title, ...content) => element("div", { className: "card" }, element("h1", {}, title), content);
const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));

function backing({ confidence, lower_bound: bound }) {
  if (bound) return `On average only; at least ${(Math.floor(1000 * bound.value) / 10).toFixed(1)}% with ${exactly(bound.confidence)} confidence`;
  return confidence ? exactly(confidence) : "No bound";
}

function tierRow(model, name) {
  const tier = model.policy[name];
  const open = tier.threshold !== null;
  return row("td", [
    element("span", { className: `chip ${name}` }, tierName(model, name)),
    `${exactly(tier.target)} ${TARGETS[tier.metric]}`,
    backing(tier),
    open ? `${name === "rule_out" ? "Below" : "From"} ${percent(tier.threshold)}` : "Closed",
    open && tier.in_tier ? `${tier.errors} in ${tier.in_tier} (${name === "rule_out" ? "NPV" : "PPV"} ${(100 - (100 * tier.errors) / tier.in_tier).toFixed(1)}%)` : "–",
  ]);
}

function estimate({ value, low, high }) {
  if (value === null) return "–";
  return value.toFixed(3) + (low === null ? "" : ` (${low.toFixed(3)} to ${high.toFixed(3)})`);
}

export function modelPage(model) {
  const { units, positives } = model.policy;
  const facts = model.card.map(([name, text]) => element("tr", {}, element("th", {}, name), element("td", {}, text)));
  byId("page-model").append(
    card(
      "Targets and their evidence",
      element("p", {}, model.evidence),
      element(
        "table",
        {},
        element("thead", {}, row("th", ["Tier", "Target", "Confidence", "Locked threshold", "Errors in the tier"])),
        element("tbody", {}, tierRow(model, "rule_out"), tierRow(model, "rule_in")),
      ),
      element("p", { className: "muted" }, `Set on ${units} cases, ${positives} of them positive. They speak only for cases like those.`),
      element("h2", {}, "On its own held-out cases, with 95% intervals"),
      figures(Object.entries(METRICS).map(([name, title]) => [title, estimate(model.metrics[name])])),
    ),
    card("Model card", element("table", {}, element("tbody", {}, facts))),
  );
}
