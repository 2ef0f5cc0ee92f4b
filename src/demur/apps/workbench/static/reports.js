// The pages that only report: how the labels stand against the targets, and the DICOM node's state.

import * as api from "./api.js";
import {
  button,
  byId,
  card,
  count,
  element,
  facts,
  figures,
  fill,
  heading,
  muted,
  note,
  report,
  verdicts,
} from "./dom.js";

const ABOUT =
  "Blind labels are set against the model's targets, for each patient's first exam or case, in order of arrival.";
const HIDDEN = "The verdicts are hidden while you label blind, as they can give a case's answer away.";

function caseGroups(groups, openCase) {
  return groups.map(({ heading: title, text, links, count: all }, at) => [
    title !== groups[at - 1]?.heading && heading(title),
    element("p", {}, text),
    element(
      "div",
      { className: "group wraps" },
      links.map(([number, name]) => button(name, () => openCase(number))),
      all > links.length && element("span", { className: "muted" }, `and ${count(all - links.length)} more`),
    ),
  ]);
}

function drawStanding({ sections, groups, notes, hidden }, openCase) {
  const unblind = async () => {
    const shown = await api.postAsking("standing").catch(report);
    if (shown) drawStanding(shown, openCase);
  };
  fill(
    byId("page-standing"),
    card(
      "How the labels stand",
      muted(ABOUT),
      notes.map(note),
      hidden && [note(HIDDEN), button("Show the verdicts", unblind)],
    ),
    sections.map((section) => card(section.heading, verdicts(section.verdicts))),
    groups.length > 0 && card("Which cases count", caseGroups(groups, openCase)),
  );
}

export async function showStanding(openCase) {
  fill(byId("page-standing"), card("How the labels stand", muted("Working…")));
  drawStanding(await api.get("standing"), openCase);
}

export async function showNode() {
  const node = await api.get("node");
  const tiles = (names) => figures(Object.entries(names).map(([name, title]) => [title, count(node[name])]));
  const aside = Object.entries(node.set_aside).map(([why, number]) => [count(number), why]);
  fill(
    byId("page-node"),
    card(
      "DICOM node",
      muted(node.summary),
      verdicts(node.troubles.map((text) => ["fails", text])),
      heading("Patients and exams"),
      tiles({ patients: "Patients", exams: "Exams", gathering: "Still arriving", waiting: "Being triaged" }),
      heading("Their images"),
      tiles({ received: "Received", failed: "Could not be read", repeated: "Sent to us again" }),
      node.sends && [
        heading("Reports and key images for the archive"),
        tiles({ sent: "Sent", unsent: "Waiting to be sent", refused: "Refused by the archive" }),
      ],
      aside.length > 0 && [heading("Set aside"), facts(aside)],
    ),
    card(
      "Are new patients like the earlier ones?",
      node.drift ? verdicts(node.drift) : muted("Hidden while you label blind."),
    ),
  );
}
