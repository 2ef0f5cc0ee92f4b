// The viewer of both pages: the stage, its tools, a cine's slider, and the box in figures.

import { button, element, report } from "./dom.js";
import { Stage } from "./stage.js";

const SIDES = ["Left", "Top", "Right", "Bottom"];
const slider = (text, input, ...more) => element("label", { className: "slider" }, text, input, more);
const range = (min, max, value) => element("input", { type: "range", min, max, value });

export class Viewer {
  #turn = 0;
  #loading = null;
  #wanted = null;
  #given = { box: null };
  #found = [];

  // `on` has box(box, frame), and may have editing(). `finds` is whether the model finds lesions.
  constructor(on, finds) {
    this.on = on;
    this.stage = new Stage({
      start: () => this.#stayOnThisFrame(),
      draw: (box) => {
        on.editing?.();
        this.mark({ box, frame: this.frame });
      },
      finish: (box) => on.box(box, this.frame),
    });
    this.node = element(
      "div",
      { className: "viewer" },
      this.stage.node,
      this.#cineRow(),
      this.#tools(),
      this.#boxForm(finds),
    );
  }

  get frame() {
    return this.stage.shape?.frames > 1 ? this.stage.shape.frame : null;
  }

  #tools() {
    const [brightness, contrast] = [range(20, 300, 100), range(20, 300, 100)];
    brightness.oninput = contrast.oninput = () => {
      this.stage.image.style.filter = `brightness(${brightness.value}%) contrast(${contrast.value}%)`;
    };
    const reset = () => {
      brightness.value = contrast.value = 100;
      brightness.oninput();
      this.stage.fit();
    };
    this.pan = button("Pan", () => this.#usePan(this.pan.ariaPressed !== "true"), {
      ariaPressed: "false",
      title: "Or drag with Shift",
    });
    const zoom = [
      button("−", () => this.stage.zoomBy(1 / 1.5), { ariaLabel: "Zoom out" }),
      button("+", () => this.stage.zoomBy(1.5), { ariaLabel: "Zoom in" }),
    ];
    const buttons = element("span", { className: "group" }, zoom, this.pan, button("Reset", reset));
    return element(
      "div",
      { className: "tools" },
      buttons,
      slider("Brightness", brightness),
      slider("Contrast", contrast),
    );
  }

  #usePan(pans) {
    this.pan.ariaPressed = String(pans);
    this.stage.draws = !pans && !this.fields.disabled;
    this.stage.node.classList.toggle("pans", !this.stage.draws);
  }

  #cineRow() {
    this.slider = Object.assign(range(0, 0, 0), { className: "frame" });
    this.counter = element("output");
    this.slider.oninput = () => this.goTo(this.slider.valueAsNumber);
    this.cine = Object.assign(slider("Frame", this.slider, this.counter), { hidden: true });
    return this.cine;
  }

  #boxForm(finds) {
    this.edges = SIDES.map(() => element("input", { type: "number", min: 0, step: "any", required: true }));
    const typed = () =>
      this.edges.every((input) => input.value) ? this.edges.map((input) => input.valueAsNumber) : null;
    // It is disabled and never removed, as the picture would then grow under the pointer.
    this.accept = button("Accept the found box", () => this.on.box(this.stage.boxes[0].box, this.frame), {
      hidden: !finds,
    });
    const inputs = this.edges.map((input, at) => element("label", {}, SIDES[at], input));
    const buttons = [
      element("button", {}, "Use this box"),
      button("No box", () => this.on.box(null, this.frame)),
      this.accept,
    ];
    this.fields = element(
      "fieldset",
      {},
      element("span", { className: "edges" }, inputs),
      element("span", { className: "group" }, buttons),
    );
    const form = element("form", { ariaLabel: "The box, in pixels" }, this.fields);
    form.oninput = () => {
      this.on.editing?.();
      this.accept.disabled = true;
      this.stage.outlineBoxes(typed() ? [{ box: typed(), kind: "given" }] : []);
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      this.#stayOnThisFrame();
      this.on.box(typed(), this.frame);
    };
    return form;
  }

  // A box belongs to the frame that is on the screen, so one that is still on its way is dropped.
  #stayOnThisFrame() {
    if (this.#loading) this.#turn++;
    this.#loading = this.#wanted = null;
    this.slider.value = this.frame ?? 0;
  }

  #display(preview) {
    this.stage.show(preview);
    this.cine.hidden = preview.frames === 1;
    this.slider.max = preview.frames - 1;
    this.counter.value = `${preview.frame} (0 to ${preview.frames - 1})`;
    this.mark(this.#given, this.#found);
  }

  // One request at a time, and then the newest frame that was asked for.
  goTo(frame) {
    this.slider.value = this.#wanted = frame;
    this.#loading ??= this.#follow(this.#turn);
    return this.#loading;
  }

  async #follow(turn) {
    try {
      do {
        const preview = await this.load(this.#wanted);
        if (turn !== this.#turn) return;
        this.#display(preview);
      } while (this.#wanted !== this.stage.shape.frame);
    } catch (error) {
      if (turn !== this.#turn) return;
      report(error);
    }
    this.#loading = null;
    this.#stayOnThisFrame();
  }

  close(message) {
    this.#turn++;
    this.#loading = null;
    this.stage.say(message);
    this.cine.hidden = true;
    this.mark({ box: null });
    this.lock(true);
  }

  // `load(frame)` gives a preview. False if another image was opened meanwhile.
  async open(load, frame = null) {
    this.close("");
    const turn = this.#turn;
    this.load = load;
    const preview = await load(frame).catch((error) => {
      if (turn === this.#turn) throw error;
    });
    if (turn !== this.#turn) return false;
    this.#display(preview);
    this.slider.value = preview.frame;
    this.stage.fit();
    this.lock(false);
    return true;
  }

  lock(locked) {
    this.fields.disabled = locked;
    this.#usePan(this.pan.ariaPressed === "true");
  }

  // Each has a box and its frame, and is drawn on that frame only.
  mark(given, found = []) {
    [this.#given, this.#found] = [given, found];
    const boxes = [{ ...given, kind: "given" }, ...found.map((own) => ({ ...own, kind: "found" }))].filter(
      ({ box, frame = null }) => box && (frame === null || this.frame === null || frame === this.frame),
    );
    this.stage.outlineBoxes(boxes);
    this.accept.disabled = boxes[0]?.kind !== "found";
    for (const [at, input] of this.edges.entries()) input.value = boxes[0] ? Number(boxes[0].box[at].toFixed(1)) : "";
  }
}
