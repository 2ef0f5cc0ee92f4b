// The worklist page: the list and its filters, the keys, and keeping up with the server.

import { addFiles, offerOldLists } from "./adding.js";
import * as api from "./api.js";
import { amount, ask, byId, count, report } from "./dom.js";
import { exportList } from "./exporting.js";
import { joinLabels } from "./joining.js";
import { List } from "./list.js";
import { askForReader, recalled, remember } from "./reader.js";
import { Reading } from "./reading.js";
import { labelKeys } from "./record.js";

const EMPTY = "Drop images or a folder here, with their manifest if there is one.";
const STEPS = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };
const TURNS = { ArrowRight: 1, l: 1, ArrowLeft: -1, h: -1 };

export class Worklist {
  // Once the reader has touched a case, the order changes only when they ask.
  #touched = false;
  #sortedAt = "";
  #seen = "";
  #sorting = 0;
  #starting = null;
  started = false;
  // The case to open when the page is next shown.
  wanted = null;
  onBlind = () => {};

  constructor(model, state) {
    this.state = state;
    this.keys = labelKeys(model.classes);
    this.list = new List(model, (number) => this.#choose(number));
    this.reading = new Reading(model, this.list.unsaved, () => this.#afterChange());
    const again = () => this.#sort().catch(report);
    byId("show").onchange = byId("sort").onchange = ({ target }) => {
      remember({ [target.id]: target.value });
      byId("list").focus();
      again();
    };
    byId("search").oninput = byId("resort").onclick = again;
    byId("previous").onclick = () => this.#step(-1);
    byId("next").onclick = () => this.#step(1);
    byId("blind").onchange = () => this.#turnBlind(byId("blind").checked).catch(report);
    byId("reader").onclick = () => this.#changeReader().catch(report);
    byId("export").onclick = () => exportList(this.state).catch(report);
    byId("join-file").onchange = async ({ target }) => {
      const [file] = target.files;
      target.value = "";
      if (file) await joinLabels(model, file).catch(report);
      this.#afterChange();
    };
    byId("clear").onclick = () => this.#clear().catch(report);
    byId("clear").hidden = state.has_folder;
    byId("reading").addEventListener("pointerdown", () => {
      this.#touched = true;
    });
    document.addEventListener("keydown", (event) => this.#press(event));
  }

  async start() {
    this.#starting ??= offerOldLists(this.state)
      .catch(report)
      .then(() => this.#begin());
    await this.#starting;
    if (this.wanted !== null) this.#choose(this.wanted);
    this.wanted = null;
  }

  async #begin() {
    const { show = "all", sort = this.state.has_node ? "newest" : "tier", place = null } = recalled();
    // This reader may be blind, so nothing of the last one's stays while their own list is on its way.
    this.#sorting++;
    this.list.setOrder([]);
    this.reading.close("");
    this.#showPlace();
    this.list.current = place;
    this.#touched = place !== null;
    byId("show").value = show;
    byId("sort").value = sort;
    this.#show(await api.state());
    byId("worklist").hidden = false;
    byId("list").focus();
    this.started = true;
    await this.#sort();
  }

  async #changeReader() {
    this.started = false;
    this.#starting = null;
    byId("worklist").hidden = true;
    await askForReader(this.state);
    await this.start();
  }

  #show(state) {
    const { entries, exams, triaged, failed, labelled, conflicts, review } = state.counts;
    this.state = state;
    this.onBlind(state);
    const parts = [
      `${count(labelled)} of ${amount(entries, exams && exams === entries ? "exam" : "case")} labelled`,
      conflicts && `${count(conflicts)} in conflict`,
      `${count(triaged)} triaged`,
      review !== null && `${count(review)} for review`,
      failed && `${count(failed)} not triaged`,
    ];
    byId("list-status").textContent = `${parts.filter(Boolean).join(", ")}.`;
    Object.assign(byId("progress"), { max: entries || 1, value: labelled });
    byId("blind").checked = state.blind;
    for (const option of byId("worklist").querySelectorAll("option.by-model")) {
      option.disabled = state.blind;
      if (state.blind && option.selected) option.closest("select").selectedIndex = 0;
    }
  }

  get #sortedByModel() {
    return byId("sort").selectedOptions[0].matches(".by-model");
  }

  // What the order depends on, other than labels.
  get #progress() {
    const byModel = this.#sortedByModel || byId("show").value !== "all";
    return `${this.state.counts.entries},${byModel ? this.state.counts.triaged + this.state.counts.failed : ""}`;
  }

  async #sort(reopen = false) {
    const turn = ++this.#sorting;
    this.#sortedAt = this.#progress;
    const order = await api.get("order", {
      show: byId("show").value,
      sort: byId("sort").value,
      search: byId("search").value,
    });
    if (turn !== this.#sorting) return;
    byId("resort").hidden = true;
    const kept = this.#touched && order.includes(this.list.current);
    const number = kept ? this.list.current : order[0];
    this.list.setOrder(order).catch(report);
    if (!order.length) {
      this.list.select(null);
      this.reading.close(this.state.counts.entries ? "No case fits the search and the filter." : EMPTY);
    } else if (reopen || number !== this.reading.number) this.#open(number, { unasked: true });
    this.#showPlace();
  }

  #showPlace() {
    const place = this.list.order.indexOf(this.list.current) + 1;
    byId("place").textContent = place ? `${count(place)} of ${count(this.list.order.length)}` : "";
  }

  #open(number, how) {
    this.list.select(number);
    this.#showPlace();
    this.reading.open(number, how);
  }

  #choose(number) {
    this.#touched = true;
    remember({ place: number });
    byId("worklist").classList.remove("listing");
    if (number !== this.reading.number) this.#open(number);
  }

  #step(by) {
    const next = this.list.order[this.list.order.indexOf(this.list.current) + by];
    if (next !== undefined) this.#choose(next);
  }

  #press(event) {
    const types = event.target.matches("select, input:not([type=checkbox], [type=file], [type=range])");
    const taken =
      event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog") || this.reading.busy;
    if (!this.started || byId("page-worklist").hidden || types || taken) return;
    const { act } = this.reading;
    const once = (action) => event.repeat || action();
    if (event.key in STEPS) this.#step(STEPS[event.key]);
    else if (event.key in TURNS && event.target.type !== "range") this.reading.turn(TURNS[event.key]);
    else if (this.keys.has(event.key)) once(() => act.label(this.keys.get(event.key)));
    else if (event.key === "x") once(() => act.label(""));
    else if (event.key === "u") once(act.undo);
    else return;
    this.#touched = true;
    event.preventDefault();
  }

  #afterChange() {
    this.#touched = true;
    this.list.redraw();
    if (this.list.current !== null) remember({ place: this.list.current });
    // If this fails, the next pulse says so.
    api
      .state()
      .then((state) => this.keepUp(state))
      .catch(() => {});
  }

  async keepUp(state) {
    if (!this.started || byId("page-worklist").hidden) return;
    const [turnedBlind, now] = [state.blind !== this.state.blind, JSON.stringify(state)];
    this.#show(state);
    if (turnedBlind) return this.#sort(true);
    if (now === this.#seen) return;
    if (this.#progress !== this.#sortedAt && !(this.#touched && this.list.order.length) && !this.reading.busy)
      await this.#sort();
    byId("resort").hidden = this.#progress === this.#sortedAt;
    await this.list.refresh();
    if (await this.reading.refresh()) this.#seen = now;
  }

  async #turnBlind(blind) {
    const warning = "Once you have seen the model's answers, no later label of yours on these cases counts as blind.";
    if (!blind && (await ask(warning, { "": "Stay blind", yes: "Show the answers" })) !== "yes")
      return this.#show(this.state);
    await api.postInTurn("reader", { blind });
    this.#show(await api.state());
    return this.#sort(true);
  }

  async #clear() {
    if (
      !(await ask("Clear the worklist, and every label in it? This can't be undone.", {
        "": "Cancel",
        yes: "Clear it",
      }))
    )
      return;
    await api.postInTurn("clear");
    await this.#begin();
  }

  async add(files) {
    await this.start();
    // The most urgent case will open, unless the reader goes on working meanwhile.
    if (this.#sortedByModel) {
      remember({ place: null });
      this.#touched = false;
    }
    await addFiles(files);
    this.#show(await api.state());
    await this.#sort();
    await this.reading.refresh();
  }
}
