// Download the worklist as a manifest.

import * as api from "./api.js";
import { ask, count, download, showNotes } from "./dom.js";

export async function exportList({ counts, plans }) {
  const choices = { "": "Cancel", labelled: "Labelled cases", all: "All cases" };
  for (const plan of plans) choices[plan] = `Cases of plan ${plan}`;
  const conflicts = counts.conflicts ? ` In conflict, and so with no label: ${count(counts.conflicts)}.` : "";
  const apart = plans.length ? " A plan's cases are exported only by themselves." : "";
  const choice = await ask(
    `${count(counts.labelled)} of ${count(counts.cases)} cases have a label.${conflicts}${apart}`,
    choices,
  );
  if (!choice) return;
  const plan = plans.includes(choice) ? choice : "";
  const { content, left_out: leftOut } = await api.get("export", { labelled: choice === "labelled", plan });
  download(
    plan ? "labelled.csv" : "manifest.csv",
    Uint8Array.from(atob(content), (char) => char.charCodeAt(0)),
    "text/csv",
  );
  showNotes(leftOut.length ? [`Left out until their boxes are drawn again: ${leftOut.join(", ")}.`] : []);
}
