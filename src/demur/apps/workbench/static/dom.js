// Small helpers for the page. Text only ever enters it as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function element(tag, { style = {}, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...present(children));
  return node;
}

export const fill = (node, ...children) => node.replaceChildren(...present(children));
export const button = (text, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, text);
export const muted = (...text) => element("p", { className: "muted" }, text);
export const note = (text) => element("p", { className: "note" }, text);
export const heading = (text) => element("h2", {}, text);
export const failure = (text) => element("p", { className: "verdict fails" }, text);
export const folded = (title, content) => element("details", {}, element("summary", {}, title), content);
export const card = (title, ...content) => element("div", { className: "card" }, element("h1", {}, title), content);
export const verdicts = (list) => list.map(([status, text]) => element("p", { className: `verdict ${status}` }, text));

export function figures(pairs) {
  const tiles = pairs.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  return element("dl", { className: "figures" }, tiles);
}

export function facts(pairs) {
  const rows = pairs.map(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]);
  return element("dl", { className: "facts" }, rows);
}

// Messages float above the page, so that nothing moves under the pointer.
function float(id, lines) {
  fill(
    byId(id).firstElementChild,
    lines.map((line) => element("p", {}, line)),
  );
  byId(id).hidden = !lines.length;
}

// Errors stay, one under another, until they are closed.
const errors = new Set();

export function showError(message) {
  if (message) errors.add(message);
  else errors.clear();
  float("error", [...errors]);
}

export const showNotes = (lines) => float("notes", lines);
export const report = (error) => showError(error.message);

// Gives the value of the button that was pressed, or "" for Escape.
export function ask(question, choices) {
  const buttons = Object.entries(choices).map(([value, text]) => element("button", { value }, text));
  const dialog = element(
    "dialog",
    {},
    element("p", {}, question),
    element("form", { method: "dialog", className: "bar" }, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((answer) => {
    dialog.onclose = () => {
      dialog.remove();
      answer(dialog.returnValue);
    };
  });
}

export function download(name, content, type) {
  const url = URL.createObjectURL(new Blob([content], { type }));
  element("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}

// A probability never shows as 0% or 100%, since no model is that sure.
export function percent(share) {
  if (share < 0.0005) return "<0.1%";
  return share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

export const count = (number) => number.toLocaleString("en");
export const amount = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const when = (time) =>
  Number.isNaN(Date.parse(time))
    ? time
    : new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
