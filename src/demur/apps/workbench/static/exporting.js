// Download the worklist as a manifest.

import * as api from "./api.js";
import { ask, count, download, showNotes } from "./dom.js";

const EVERY_CASE = "Every case is exported, so that an analysis can see which labels are missing.";

export async function exportList({ counts, blind }) {
  const choices = await api.get("exports");
  if (!choices.length) return showNotes(["There is nothing to export yet."]);
  const labelled = `${count(counts.labelled)} of ${count(counts.entries)} have ${blind ? "your" : "a"} label.`;
  const conflicts = counts.conflicts ? ` In conflict, and marked so with no label: ${count(counts.conflicts)}.` : "";
  const buttons = Object.fromEntries([["", "Cancel"], ...choices.map(({ title }) => [title, title])]);
  const title = await ask(`${labelled}${conflicts} ${EVERY_CASE}`, buttons);
  const { unit, plan } = choices.find((own) => own.title === title) ?? {};
  const file = unit && (await api.postAsking("export", { unit, plan }));
  if (!file) return;
  download(
    plan ? "labelled.csv" : unit === "exams" ? "exams.csv" : "manifest.csv",
    Uint8Array.from(atob(file.content), (char) => char.charCodeAt(0)),
    "text/csv",
  );
  showNotes(file.notes);
}
