// Download the worklist as a manifest.

import * as api from "./api.js";
import { ask, count, download, showNotes } from "./dom.js";

const EVERY_CASE = "Every case is exported, so that an analysis can see which labels are missing.";

export async function exportList({ counts, plans }) {
  const choices = { "": "Cancel", all: "All cases" };
  for (const plan of plans) choices[plan] = `Cases of plan ${plan}`;
  const conflicts = counts.conflicts ? ` In conflict, and so with no label: ${count(counts.conflicts)}.` : "";
  const apart = plans.length ? " A plan's cases have an export of their own." : "";
  const choice = await ask(
    `${count(counts.labelled)} of ${count(counts.cases)} cases have a label.${conflicts} ${EVERY_CASE}${apart}`,
    choices,
  );
  if (!choice) return;
  const plan = plans.includes(choice) ? choice : "";
  const { content, notes } = await api.get("export", { plan });
  download(
    plan ? "labelled.csv" : "manifest.csv",
    Uint8Array.from(atob(content), (char) => char.charCodeAt(0)),
    "text/csv",
  );
  showNotes(notes);
}
