// The pages that only report: how the labels stand against the targets, and the DICOM node's state.

import * as api from "./api.js";
import { byId, card, count, facts, figures, fill, heading, muted, note, verdicts } from "./dom.js";

export async function showStanding() {
  fill(byId("page-standing"), card("How the labels stand", muted("Working…")));
  const { sections, notes } = await api.get("standing");
  const about =
    "Blind labels are set against the model's targets, one case or exam for each patient, in order of arrival.";
  fill(
    byId("page-standing"),
    card("How the labels stand", muted(about), notes.map(note)),
    sections.map((section) => card(section.heading, verdicts(section.verdicts))),
  );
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
      heading("Images"),
      tiles({ received: "Received", waiting: "Waiting", failed: "Failed", repeated: "Sent to us again" }),
      heading("Studies"),
      tiles({ gathering: "Not yet answered" }),
      node.sends && [
        heading("Result objects"),
        tiles({ sent: "Sent", unsent: "In the outbox", refused: "Refused by the archive" }),
      ],
      aside.length > 0 && [heading("Set aside"), facts(aside)],
    ),
    card("Drift", verdicts(node.drift)),
  );
}
