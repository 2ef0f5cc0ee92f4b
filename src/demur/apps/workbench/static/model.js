// The page about the model.

import { byId, card, facts, figures, fill, element, muted, verdicts } from "./dom.js";

const METRICS = {
  auroc: "AUROC",
  average_precision: "Average precision",
  ece: "Calibration error (ECE)",
  brier: "Brier score",
};

function estimate({ value, low, high }) {
  if (value === null) return "–";
  const holdsValue = low !== null && low <= value && value <= high;
  return value.toFixed(3) + (holdsValue ? ` (${low.toFixed(3)} to ${high.toFixed(3)})` : "");
}

export function modelPage(model) {
  const metrics = Object.entries(METRICS).map(([name, title]) => [title, estimate(model.metrics[name])]);
  fill(
    byId("page-model"),
    card(
      model.name,
      model.learned.map((text) => element("p", {}, text)),
      muted(`Its id is ${model.id}.`),
    ),
    model.promises.map((section) => card(section.heading, verdicts(section.verdicts))),
    card(
      "How well it ranks cases",
      muted(
        `On its own held-out cases${model.found_boxes ? " with given boxes" : ""}, with 95% intervals. Another site's may differ.`,
      ),
      figures(metrics),
    ),
    card("Model card", facts(model.facts)),
  );
}
