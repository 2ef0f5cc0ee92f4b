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
  const ranking = model.ranking.map(({ whose, metrics }) => [
    muted(`${whose}, with 95% intervals.`),
    figures(Object.entries(METRICS).map(([name, title]) => [title, estimate(metrics[name])])),
  ]);
  fill(
    byId("page-model"),
    card(
      model.name,
      model.learned.map((text) => element("p", {}, text)),
      muted(`Its id is ${model.id}.`),
    ),
    model.promises.map((section) => card(section.heading, verdicts(section.verdicts))),
    card("How well it ranks cases", ranking, muted("Another site's figures may differ.")),
    card("Model card", facts(model.facts)),
  );
}
