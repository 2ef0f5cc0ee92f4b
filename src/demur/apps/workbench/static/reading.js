// The case that is open in the worklist, and what the reader does to it.

import * as api from "./api.js";
import { button, byId, fill, report, showError } from "./dom.js";
import { headline, labelButtons, record } from "./record.js";
import { foundBox, showHeadline } from "./result.js";
import { Viewer } from "./viewer.js";

export class Reading {
  // The open case: { number, view, shown, ready }. `shown` is what the server last said of it.
  #open = null;
  #changes = Promise.resolve();
  #unsaved = 0;

  constructor(model, changed) {
    this.model = model;
    this.changed = changed;
    this.viewer = new Viewer({ box: (box, frame) => this.#change(`views/${this.#open.view}/box`, { box, frame }) });
    byId("list-viewer").append(this.viewer.node);
    this.act = {
      label: (label, settles = false) => this.#change("label", { label, settles }),
      undo: () => this.#change("undo"),
      remove: (removed) => this.#change("removed", { removed }),
      reveal: () => this.#change("reveal"),
      replace: (image) => this.#change(`views/${this.#open.view}/image`, { image }),
      explain: () => api.get(`cases/${this.#open.number}/explanation`),
    };
    window.addEventListener("beforeunload", (event) => this.#unsaved && event.preventDefault());
  }

  get busy() {
    return this.viewer.stage.dragging;
  }

  close(message) {
    this.#open = null;
    this.viewer.close(message);
    this.#blank("No case");
  }

  #blank(name) {
    byId("list-name").textContent = name;
    byId("reading").dataset.number = byId("saved").textContent = "";
    showHeadline(byId("list-tier"), "waiting", "", "");
    for (const id of ["views", "list-result"]) fill(byId(id));
    for (const own of byId("labels").children) Object.assign(own, { ariaPressed: "false", disabled: !this.#open });
  }

  open(number) {
    const open = { number, view: 0, shown: null };
    this.#open = open;
    this.#blank("…");
    const fetched = api.get(`cases/${number}`).then((shown) => {
      open.shown = shown;
    });
    open.ready = Promise.all([fetched, this.#loadPicture(open)]).then(() => this.#draw(open, true));
    return open.ready.catch(report);
  }

  async #loadPicture(open) {
    const load = (frame) => api.get(`cases/${open.number}/views/${open.view}`, { frame });
    await this.viewer.open(load).catch((error) => this.viewer.close(error.message));
  }

  async #showView(open, view) {
    open.view = view;
    await this.#loadPicture(open);
    this.#draw(open, true);
  }

  #drawBox(open, toItsFrame) {
    const { pictures, answer, plan } = open.shown;
    const { box, frame } = pictures[open.view];
    const middle = this.viewer.frame === null ? null : Math.floor(this.viewer.stage.shape.frames / 2);
    const marked = (open.view === 0 && !box && foundBox(answer)) || {
      box,
      frame: this.viewer.frame === null ? null : (frame ?? middle),
    };
    this.viewer.mark(marked);
    this.viewer.lock(Boolean(plan) || !this.viewer.stage.shape);
    if (
      toItsFrame &&
      marked.box &&
      ![marked.frame, this.viewer.frame].includes(null) &&
      marked.frame !== this.viewer.frame
    )
      this.viewer.goTo(marked.frame);
  }

  #draw(open, toItsFrame = false) {
    if (open !== this.#open || !open.shown) return;
    const { shown } = open;
    const tabs = shown.pictures.map((_, at) =>
      button(`View ${at + 1}`, () => this.#showView(open, at), { ariaPressed: String(at === open.view) }),
    );
    byId("list-name").textContent = shown.details.id;
    fill(byId("views"), tabs.length > 1 && tabs);
    headline(byId("list-tier"), this.model, shown);
    fill(byId("labels"), labelButtons(this.model, shown, this.act));
    fill(byId("list-result"), record(this.model, shown, this.act));
    if (!this.busy) this.#drawBox(open, toItsFrame);
    byId("reading").dataset.number = shown.number;
  }

  #take(open, shown) {
    const files = (own) => own.pictures.map((picture) => picture.digest).join() + own.absent;
    const otherImage = files(shown) !== files(open.shown);
    open.shown = shown;
    return otherImage && open === this.#open ? this.#showView(open, 0) : this.#draw(open);
  }

  // Changes go in the order in which they were made, each to the case that was open at the time.
  #change(path, body = {}) {
    const open = this.#open;
    if (!open) return;
    this.#unsaved++;
    byId("saved").textContent = "Saving…";
    this.#changes = this.#changes.then(() => this.#send(open, path, body));
  }

  async #send(open, path, body) {
    let outcome = "Saved";
    try {
      await open.ready;
      const [route, seen] = [`cases/${open.number}/${path}`, open.shown.revision];
      await this.#take(
        open,
        await (body.image ? api.upload(`${route}?seen=${seen}`, body) : api.post(route, { ...body, seen })),
      );
      if (this.#open?.number === open.number && this.#open !== open) this.open(open.number);
    } catch (error) {
      outcome = "Not saved";
      showError(`${open.shown?.details.id ?? "This case"}: ${error.message}`);
      this.#draw(open);
    }
    if (--this.#unsaved === 0 && open === this.#open) byId("saved").textContent = outcome;
    this.changed();
  }

  // For what another reader, or a dropped file, has changed. False if it must be tried again.
  async refresh() {
    const open = this.#open;
    if (!open) return true;
    if (this.#unsaved || this.busy) return false;
    if (
      !(await open.ready.then(
        () => true,
        () => false,
      ))
    )
      return this.open(open.number).then(() => true);
    const before = open.shown;
    const shown = await api.get(`cases/${open.number}`);
    if (this.#unsaved || this.busy || open.shown !== before) return false;
    if (JSON.stringify(shown) !== JSON.stringify(before)) await this.#take(open, shown);
    return true;
  }
}
