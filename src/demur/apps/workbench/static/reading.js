// The case that is open in the worklist, and what the reader does to it.

import * as api from "./api.js";
import { byId, element, fill, report, showError } from "./dom.js";
import { namesOf } from "./list.js";
import { headline, labelButtons, record } from "./record.js";
import { foundBoxes, showHeadline } from "./result.js";
import { Strip } from "./strip.js";
import { Viewer } from "./viewer.js";

const MOVED = "The list moved to another case just then, so nothing was changed.";
const frameOf = (open) => open.shown.frames.find((own) => own.place === open.place) ?? open.shown.frames[0];

export class Reading {
  // The open case: { number, place, shown, unseen, ready }. `shown` is what the server last said of it.
  #open = null;
  #unsaved = 0;

  // `failures` has, for each case whose last change was not saved, the reason.
  constructor(model, failures, changed) {
    Object.assign(this, { model, failures, changed });
    this.viewer = new Viewer({ box: (box, frame) => this.#changeImage("box", { box, frame }) }, model.found_boxes);
    this.strip = new Strip(model, byId("strip"), (place) => this.#goTo(place));
    byId("list-viewer").append(this.viewer.node);
    const sources = model.label_sources.map((name) => element("option", { selected: name === "reading" }, name));
    fill(byId("source"), sources);
    byId("source").onchange = () => byId("list").focus();
    const labelling = (label, settles = false) => ({ label, settles, source: byId("source").value });
    this.act = {
      label: (...given) => this.#change("label", labelling(...given)),
      labelImage: (...given) => this.#change("label", labelling(...given), frameOf(this.#open).number),
      undo: () => this.#change("undo"),
      remove: (removed) => this.#change("removed", { removed }),
      putImageBack: () => this.#change("removed", { removed: false }, frameOf(this.#open).number),
      reveal: () => this.#change("reveal"),
      replace: (image) => this.#changeImage("image", { image }),
      show: ({ view, frame }) => this.#goTo(view, frame),
      explain: () => api.get(`cases/${this.#open.number}/explanation`),
    };
    window.addEventListener("beforeunload", (event) => this.#unsaved && event.preventDefault());
  }

  get number() {
    return this.#open?.number;
  }

  get busy() {
    return this.viewer.stage.dragging;
  }

  close(message) {
    this.#open = null;
    this.#blank("No case", message);
    byId("strip").hidden = true;
  }

  #blank(name, message) {
    this.viewer.close(message);
    this.strip.clear();
    byId("list-name").textContent = name;
    byId("reading").dataset.number = byId("saved").textContent = "";
    showHeadline(byId("list-tier"), "waiting", "", "");
    fill(byId("list-result"));
    for (const own of byId("labels").children) Object.assign(own, { ariaPressed: "false", disabled: !this.#open });
  }

  // A case that takes another's place unasked is `unseen` until it is drawn. A key until then was meant for the other.
  open(number, { unasked = false } = {}) {
    const unseen = unasked && this.#open !== null && number !== this.number;
    const open = { number, place: null, shown: null, unseen };
    this.#open = open;
    this.#blank("…", "");
    open.ready = api.get(`cases/${number}`).then((shown) => {
      open.shown = shown;
      return this.#showImage(open, shown.frames[0].place);
    });
    return open.ready.catch(report);
  }

  // A cine opens on the frame that has the box.
  async #showImage(open, place, frame) {
    if (open !== this.#open) return;
    open.place = place;
    const image = frameOf(open);
    const load = (frame) => api.get(`cases/${image.number}/views/${image.view}`, { frame });
    const first = frame ?? (image.box ? null : foundBoxes(open.shown, place)[0]?.frame) ?? null;
    await this.viewer.open(load, first).catch((error) => this.viewer.close(error.message));
    this.#draw(open);
  }

  #goTo(place, frame) {
    this.#open.turned = true;
    return this.#showImage(this.#open, place, frame);
  }

  turn(by) {
    const frames = this.#open?.shown?.frames ?? [];
    const next = frames[frames.findIndex((own) => own.place === this.#open.place) + by];
    if (next) this.#goTo(next.place);
  }

  #drawBoxes(open) {
    const { box, frame, place } = frameOf(open);
    const middle = this.viewer.frame === null ? null : Math.floor(this.viewer.stage.shape.frames / 2);
    this.viewer.mark({ box, frame: frame ?? middle }, foundBoxes(open.shown, place));
    this.viewer.lock(Boolean(open.shown.plan) || !this.viewer.stage.shape);
  }

  #draw(open) {
    if (open !== this.#open || !open.shown) return;
    const { shown } = open;
    open.unseen = false;
    byId("list-name").textContent = namesOf(shown.details, shown.is_exam || shown.details.date).join(" · ");
    byId("label-heading").textContent = shown.is_exam ? "The exam's label" : "Reference label";
    headline(byId("list-tier"), this.model, shown);
    fill(byId("labels"), labelButtons(this.model, shown, this.act));
    fill(byId("list-result"), record(this.model, shown, frameOf(open), this.failures.get(open.number), this.act));
    this.strip.draw(shown, open.place);
    if (!this.busy) this.#drawBoxes(open);
    byId("reading").dataset.number = shown.number;
  }

  // The image in the viewer stays, unless the exam's answer has just come and the reader has not moved.
  #take(open, shown) {
    const [before, old] = [open.shown, frameOf(open)];
    open.shown = shown;
    const same = shown.frames.find((own) => own.number === old.number && own.view === old.view);
    const image = same && (open.turned || !before.waits || this.busy) ? same : shown.frames[0];
    open.place = image.place;
    const isOther = image !== same || image.digest !== old.digest || shown.absent !== before.absent;
    return isOther ? this.#showImage(open, image.place) : this.#draw(open);
  }

  #changeImage(what, body) {
    const { number, view } = frameOf(this.#open);
    this.#open.turned = true;
    this.#change(`views/${view}/${what}`, body, number);
  }

  // Each change goes to the case that was open at the time.
  #change(path, body = {}, number = this.number) {
    const open = this.#open;
    if (!open) return;
    if (open.unseen) return showError(MOVED);
    this.#unsaved++;
    byId("saved").textContent = "Saving…";
    api.inTurn((reader) => this.#send(open, `cases/${number}/${path}`, body, reader));
  }

  async #send(open, route, body, reader) {
    try {
      await open.ready;
      const seen = open.shown.revision;
      const shown = await (body.image
        ? api.upload(`${route}?seen=${seen}`, body, reader)
        : api.post(route, { ...body, seen }, reader));
      this.failures.delete(open.number);
      await this.#take(open, shown);
      if (this.number === open.number && this.#open !== open) this.open(open.number);
    } catch (error) {
      this.failures.set(open.number, error.message);
      showError(`${open.shown?.details.id ?? "A case"}: ${error.message}`);
      this.#draw(open);
    }
    if (--this.#unsaved === 0 && open === this.#open)
      byId("saved").textContent = this.failures.has(open.number) ? "Not saved" : "Saved";
    this.changed();
  }

  // For what another reader, a dropped file or the triage has changed. False if it must be tried again.
  async refresh() {
    const open = this.#open;
    if (!open) return true;
    if (this.#unsaved || this.busy) return false;
    await open.ready.catch(() => {});
    if (!open.shown) return this.open(open.number).then(() => true);
    const before = open.shown;
    const shown = await api.get(`cases/${open.number}`);
    if (this.#unsaved || this.busy || open.shown !== before) return false;
    if (JSON.stringify(shown) !== JSON.stringify(before)) await this.#take(open, shown);
    return true;
  }
}
