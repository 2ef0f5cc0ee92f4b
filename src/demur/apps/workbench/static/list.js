// The list of cases. It holds only their numbers, and fetches the rows that are in sight.

import * as api from "./api.js";
import { amount, byId, element, fill, percent, report } from "./dom.js";
import { className, tierName } from "./result.js";

const ROW_HEIGHT = 52;
const SPARE_ROWS = 8;
const STATES = { failed: "✕ Not triaged", absent: "✕ Image missing", hidden: "" };

// The patient and the date come first for an exam or a DICOM image.
export function namesOf({ id, patient, date }, patientFirst) {
  return [...new Set(patientFirst ? [patient, date, id] : [id, patient])].filter(Boolean);
}

export class List {
  order = [];
  current = null;
  // For each case whose last change was not saved, why.
  unsaved = new Map();
  #rows = new Map();
  #turn = 0;

  constructor(model, choose) {
    this.model = model;
    this.node = byId("list");
    this.node.onscroll = () => this.#drawAndFetch();
    new ResizeObserver(() => this.#drawAndFetch()).observe(this.node);
    this.node.onclick = (event) => {
      const row = event.target.closest("[role=option]");
      if (row) choose(Number(row.dataset.number));
    };
  }

  #inSight() {
    const first = Math.max(Math.floor(this.node.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    return {
      first,
      numbers: this.order.slice(first, first + Math.ceil(this.node.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS),
    };
  }

  #tier(row) {
    if (row.tier === null) return row.receiving ? "Receiving…" : "Waiting…";
    return STATES[row.tier] ?? tierName(this.model, row.tier, row.provisional);
  }

  #cells(row) {
    const trouble = this.unsaved.has(row.number) ? "Not saved" : row.conflict && !row.removed && "Conflict";
    const label = trouble || (row.removed ? "Removed" : className(this.model, row.label));
    const [first, ...rest] = namesOf(row, row.images !== null || row.date);
    const size = row.images !== null && amount(row.images, "image");
    return [
      element(
        "span",
        { title: [first, ...rest].join(" · ") },
        element("b", { className: "name", title: first }, first),
        element("small", {}, rest.join(" · ")),
      ),
      element("span", { className: `label ${trouble ? "conflict" : ""}` }, label),
      element("span", { className: `chip ${row.tier}` }, this.#tier(row)),
      element("small", {}, [size, row.probability !== null && percent(row.probability)].filter(Boolean).join(" · ")),
    ];
  }

  // Nodes are kept while they are in sight, so that a redraw between press and release loses no click.
  #draw() {
    const { first, numbers } = this.#inSight();
    const holder = byId("rows");
    const old = new Map([...holder.children].map((node) => [Number(node.dataset.number), node]));
    const nodes = numbers.map((number, at) => {
      const row = this.#rows.get(number);
      const node = old.get(number) ?? element("div", { role: "option" });
      node.dataset.number = number;
      node.style.top = `${(first + at) * ROW_HEIGHT}px`;
      node.ariaSelected = String(number === this.current);
      node.className = row?.removed ? "removed" : "";
      if (row) fill(node, this.#cells(row));
      return node;
    });
    holder.style.height = `${this.order.length * ROW_HEIGHT}px`;
    if (nodes.length !== old.size || nodes.some((node, at) => node !== holder.children[at])) fill(holder, nodes);
  }

  #drawAndFetch() {
    this.#draw();
    if (this.#inSight().numbers.some((number) => !this.#rows.has(number))) this.refresh().catch(report);
  }

  async refresh() {
    const turn = ++this.#turn;
    const { numbers } = this.#inSight();
    const rows = numbers.length
      ? await api.get(
          "rows",
          numbers.map((number) => ["number", number]),
        )
      : [];
    if (turn !== this.#turn) return;
    this.#rows = new Map(rows.map((row) => [row.number, row]));
    this.#draw();
  }

  redraw() {
    this.#draw();
  }

  setOrder(order) {
    this.order = order;
    this.#rows.clear();
    byId("rows").style.height = `${order.length * ROW_HEIGHT}px`;
    return this.refresh();
  }

  select(number) {
    this.current = number;
    const top = this.order.indexOf(number) * ROW_HEIGHT;
    if (top >= 0)
      this.node.scrollTop = Math.min(Math.max(this.node.scrollTop, top + ROW_HEIGHT - this.node.clientHeight), top);
    this.#drawAndFetch();
  }
}
