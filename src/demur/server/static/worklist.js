// The worklist page: a sortable table to step through and label.

import * as api from "./api.js";
import { Cases } from "./cases.js";
import { byId, download, element, percent, showError } from "./dom.js";
import { className, reasonText, showMessage, showResult, tierName } from "./result.js";

const AT_ONCE = 2;
const REDRAW_MS = 250;
const ORDERS = {
  id: (item) => item.id,
  tier: (item) => (item.error ? 1 : ({ review: 0, rule_in: 2, rule_out: 3 }[item.result?.tier] ?? 4)),
  probability: (item) => item.result?.probability ?? -1,
  label: (item) => item.label,
};
const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, undefined, { numeric: true }) : a - b);

export function worklistPage(model) {
  const cases = new Cases(model);
  const panel = byId("list-result");
  const rows = new Map();
  const claimed = new WeakSet();
  let sort = { by: "tier", direction: 1 };
  let ordered = [];
  let current = null;
  let redraw = null;

  function save() {
    try {
      cases.save();
    } catch {
      showError("This browser could not save the worklist, so a reload would lose it. Download the manifest now.");
    }
  }

  function tierCell(item) {
    if (item.error) return [element("span", { className: "chip failed" }, "✕ Not triaged"), element("small", {}, item.error)];
    if (!item.result) return [element("span", { className: "muted" }, cases.views(item) ? "Waiting…" : "Drop its image")];
    const { tier } = item.result;
    const chip = element("span", { className: `chip ${tier}` }, tierName(model, tier));
    return tier === "review" ? [chip, element("small", {}, reasonText(item.result))] : [chip];
  }

  function rowOf(item) {
    if (!rows.has(item)) {
      const names = [...new Set(["", ...model.classes, item.label])];
      const options = names.map((name) => element("option", { value: name }, className(model, name) || "–"));
      const choice = element("select", { ariaLabel: `Reference label of ${item.id}`, tabIndex: -1 }, options);
      choice.onchange = () => label(item, choice.value);
      const cells = [[], [], [], [choice]].map((content) => element("td", {}, content));
      const row = element("tr", {}, cells);
      row.addEventListener("focusin", () => item !== current && select(item));
      rows.set(item, row);
    }
    const row = rows.get(item);
    const probability = item.result?.probability ?? null;
    row.cells[0].textContent = item.id;
    row.cells[1].replaceChildren(...tierCell(item));
    row.cells[2].textContent = probability === null ? "–" : percent(probability);
    row.querySelector("select").value = item.label;
    row.ariaCurrent = item === current ? "true" : null;
    row.tabIndex = item === (current ?? ordered[0]) ? 0 : -1;
    row.querySelector("select").tabIndex = item === current ? 0 : -1;
    return row;
  }

  function draw(resort = true) {
    const key = ORDERS[sort.by];
    const focused = document.activeElement;
    if (resort) ordered = cases.all.toSorted((a, b) => sort.direction * compare(key(a), key(b)));
    const nodes = ordered.map(rowOf);
    if (resort) {
      byId("rows").replaceChildren(...nodes);
      focused.focus({ preventScroll: true });
    }
    const count = (test) => cases.all.filter(test).length;
    byId("list-status").textContent = ordered.length
      ? `${count((item) => item.result)} of ${ordered.length} triaged, ${count((item) => item.result?.tier === "review")} for ` +
        `review. ${cases.exportable.length} labelled, and only those go in the manifest.`
      : "";
    byId("list").hidden = byId("keys").hidden = byId("clear").disabled = !ordered.length;
    byId("list-empty").hidden = ordered.length > 0;
    byId("export").disabled = !cases.exportable.length;
    for (const head of byId("list").querySelectorAll("th")) {
      head.ariaSort = head.dataset.sort === sort.by ? (sort.direction > 0 ? "ascending" : "descending") : null;
    }
  }

  function label(item, name) {
    item.label = name;
    save();
    draw(false);
  }

  async function select(item) {
    current = item;
    draw(false);
    if (!item.result) return showMessage(panel, item.error || "This case has no result yet.");
    const views = cases.views(item);
    const notices = [...item.result.notices, ...(views ? [] : ["Drop this case's image again to see it."])];
    showResult(panel, model, { ...item.result, notices });
    const explained = views && (await api.predict(views, true).catch((error) => showError(error.message)));
    if (explained && item === current) showResult(panel, model, { ...item.result, explanation: explained.explanation });
  }

  async function work() {
    const waiting = (item) => !item.result && !item.error && !claimed.has(item) && cases.views(item);
    for (let item; (item = cases.all.find(waiting)); ) {
      claimed.add(item);
      try {
        item.result = { ...(await api.predict(cases.views(item), false)), id: item.id };
      } catch (error) {
        if (![413, 422].includes(error.status)) {
          claimed.delete(item);
          return showError(`${error.message} Add any file again to carry on.`);
        }
        item.error = error.message;
      }
      if (item === current) select(item);
      redraw ??= setTimeout(() => {
        redraw = null;
        save();
        draw();
      }, REDRAW_MS);
    }
  }

  document.addEventListener("keydown", (event) => {
    if (byId("page-worklist").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches("select, input") && !/^\d$/.test(event.key)) return;
    const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 }[event.key];
    const name = /^\d$/.test(event.key) ? ["", ...model.classes][event.key] : undefined;
    if (step) rows.get(ordered[ordered.indexOf(current) + step])?.focus();
    else if (current && name !== undefined) label(current, name);
    else return;
    event.preventDefault();
  });
  for (const head of byId("list").querySelectorAll("th")) {
    head.onclick = () => {
      sort = { by: head.dataset.sort, direction: sort.by === head.dataset.sort ? -sort.direction : 1 };
      draw();
    };
  }
  byId("export").onclick = () => download("manifest.csv", cases.manifest(), "text/csv");
  byId("clear").onclick = () => {
    if (cases.exportable.length && !confirm("Clear the worklist, and the labels in it?")) return;
    cases.clear();
    rows.clear();
    current = null;
    showMessage(panel, "Select a case to see its result.");
    draw();
  };
  const labelKeys = model.classes.slice(0, 9).map((name, at) => `${at + 1} labels it ${className(model, name)}`);
  byId("keys").textContent = `Keys: ↓ and ↑ (or J and K) step through the cases; ${labelKeys.join("; ")}; 0 clears the label.`;
  showMessage(panel, "Select a case to see its result.");
  draw();

  return async function add(files) {
    showError((await cases.add(files)).join(" "));
    save();
    draw();
    await Promise.all(Array.from({ length: AT_ONCE }, work));
  };
}
