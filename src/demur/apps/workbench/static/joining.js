// Labels from a pathology or registry table: a preview of what they would do, and the choices that it rests on.

import * as api from "./api.js";
import { amount, button, count, element, failure, fill, heading, muted, note, showNotes } from "./dom.js";
import { asTable } from "./files.js";
import { className } from "./result.js";

const ROLES = {
  accession: "Accession number",
  patient: "Patient id",
  side: "Side",
  date: "Date",
  label: "Result",
  source: "Source",
};
const LINES_SHOWN = 200;

function choice(title, options, value, chosen) {
  const select = element(
    "select",
    { ariaLabel: title, onchange: () => chosen(select.value) },
    options.map(([own, text]) => element("option", { value: own, selected: own === value }, text)),
  );
  return element("label", {}, title, select);
}

function table(title, header, rows) {
  const row = (tag, cells) =>
    element(
      "tr",
      {},
      cells.map((cell) => element(tag, {}, String(cell))),
    );
  const body = rows.slice(0, LINES_SHOWN).map((cells) => row("td", cells));
  return (
    rows.length > 0 && [
      heading(`${title}: ${amount(rows.length, "row")}`),
      element(
        "div",
        { className: "lines", tabIndex: 0 },
        element("table", { ariaLabel: title }, row("th", header), body),
      ),
      rows.length > LINES_SHOWN && muted(`The first ${LINES_SHOWN} are shown.`),
    ]
  );
}

// `change(settings)` asks for a new preview. Choices that are made before it comes add up.
function choices(model, preview, source, change) {
  const { headers, columns, classes } = preview;
  const listed = (none, names, text = (name) => name) => [["", none], ...names.map((name) => [name, text(name)])];
  const ofColumns = Object.entries(ROLES).map(([role, title]) =>
    choice(title, listed("(no column)", headers), columns[role], (own) =>
      change({ columns: Object.assign(columns, { [role]: own }) }),
    ),
  );
  const known = listed("(no label)", model.classes, (name) => className(model, name));
  const ofResults = Object.entries(classes).map(([result, label]) =>
    choice(result, known, label, (own) => change({ classes: Object.assign(classes, { [result]: own }) })),
  );
  const ofSource = choice("Source of other rows", listed("(choose)", model.label_sources), source, (own) =>
    change({ source: own }),
  );
  return [
    heading("Columns"),
    element("div", { className: "choices" }, ofColumns, ofSource),
    ofResults.length > 0 && [heading("What each result means"), element("div", { className: "choices" }, ofResults)],
  ];
}

function lines(model, preview) {
  const [unused, used] = [true, false].map((bad) => preview.lines.filter((own) => Boolean(own.problem) === bad));
  const remarksFirst = used.toSorted((a, b) => Boolean(b.remark) - Boolean(a.remark));
  return [
    preview.notes.map(note),
    table(
      "Not used",
      ["Row", "Names", "Result", "Why"],
      unused.map((own) => [own.row, own.names, own.result, own.problem]),
    ),
    table(
      "Matched",
      ["Row", "Names", "Case", "Label", "Remark"],
      remarksFirst.map((own) => [
        own.row,
        own.names,
        own.case,
        `${className(model, own.label)} (${own.source})`,
        own.remark,
      ]),
    ),
    muted(`The table has no row for ${count(preview.without_a_row)} of the list's cases.`),
  ];
}

export async function joinLabels(model, file) {
  const [upload, settings] = [await asTable({ file, path: file.name }), { columns: null, classes: {}, source: "" }];
  const request = (apply) => api.postAsking("join", { table: upload, settings, apply });
  const first = await request(false);
  if (!first) return;
  const dialog = element("dialog", { className: "wide", ariaLabel: "Join labels" });
  let turn = 0;

  async function again(changes, apply = false) {
    const [mine, focused] = [++turn, document.activeElement.ariaLabel];
    Object.assign(settings, changes);
    dialog.querySelector(".primary").disabled = true;
    const preview = await request(apply).catch((error) => dialog.append(failure(error.message)));
    if (!preview || mine !== turn) return;
    if (!apply) return draw(preview, focused);
    const unused = preview.lines.filter((own) => own.problem).length;
    showNotes([`${file.name} labelled ${amount(preview.labelled, "case")}. Not used: ${amount(unused, "row")}.`]);
    dialog.close();
  }

  function draw(preview, focused) {
    const go = { className: "primary", disabled: !preview.labelled };
    fill(
      dialog,
      element("h1", {}, `Join labels from ${file.name}`),
      choices(model, preview, settings.source, again),
      lines(model, preview),
      element(
        "div",
        { className: "bar" },
        button("Cancel", () => dialog.close()),
        button(`Label ${amount(preview.labelled, "case")}`, () => again({}, true), go),
      ),
    );
    [...dialog.querySelectorAll("select")].find((own) => own.ariaLabel === focused)?.focus();
  }

  draw(first);
  document.body.append(dialog);
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed));
  dialog.remove();
}
