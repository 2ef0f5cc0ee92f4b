// A picture that can be zoomed, moved and boxed with a pointer. All boxes are in the image's own pixels.

import { element } from "./dom.js";

const SMALLEST_BOX = 4;
// Handles lie halfway along the edges, away from the corners where a drag round the same lesion starts.
const HANDLES = ["left", "top", "right", "bottom"];
const LEAST_SIDE_FOR_HANDLES = 48;
const MOST_ZOOM = 16;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Stage {
  // `on` has start(), draw(box) and finish(box), for a box that is being dragged.
  constructor(on) {
    this.on = on;
    this.image = element("img", { className: "picture", alt: "The case's image", draggable: false });
    this.outlines = element("div");
    this.canvas = element("div", { className: "canvas", hidden: true }, this.image, this.outlines);
    this.message = element("p", { className: "message" });
    this.node = element("div", { className: "stage" }, this.canvas, this.message);
    this.shape = null;
    this.boxes = [];
    this.draws = true;
    this.dragging = false;
    this.fit();
    new ResizeObserver(() => this.#place()).observe(this.node);
    this.node.onpointerdown = (event) => this.#press(event);
    this.node.oncontextmenu = (event) => event.preventDefault();
    this.node.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-Math.sign(event.deltaY) / 6), event);
    };
  }

  say(text) {
    this.shape = null;
    this.canvas.hidden = true;
    this.message.textContent = text;
  }

  show(preview) {
    this.shape = preview;
    this.image.src = preview.picture;
    this.canvas.hidden = false;
    this.message.textContent = "";
    this.#place();
  }

  // Each is { box, kind, text }, and its kind is given or found. The first has the handles.
  outlineBoxes(boxes) {
    this.boxes = boxes;
    const outlines = this.shape ? boxes.map((own, at) => this.#outline(own, at === 0)) : [];
    this.outlines.replaceChildren(...outlines);
  }

  #outline({ box, kind, text }, isFirst) {
    const share = (edge, at) => edge / (at % 2 ? this.shape.height : this.shape.width);
    const [left, top, right, bottom] = box.map(share);
    const side = Math.min((right - left) * this.canvas.clientWidth, (bottom - top) * this.canvas.clientHeight);
    const handles = isFirst && side >= LEAST_SIDE_FOR_HANDLES ? HANDLES : [];
    const place = Object.entries({ left, top, width: right - left, height: bottom - top });
    return element(
      "div",
      { className: `box ${kind}`, style: Object.fromEntries(place.map(([name, own]) => [name, `${100 * own}%`])) },
      text && element("span", {}, text),
      handles.map((name) => element("i", { className: `handle ${name}` })),
    );
  }

  fit() {
    this.zoom = 1;
    this.offset = [0, 0];
    this.#place();
  }

  // The point under the pointer stays where it is.
  zoomBy(factor, pointer) {
    if (this.dragging) return;
    const area = this.node.getBoundingClientRect();
    const from = pointer
      ? [pointer.clientX - area.left - area.width / 2, pointer.clientY - area.top - area.height / 2]
      : [0, 0];
    const change = clamp(this.zoom * factor, 1, MOST_ZOOM) / this.zoom;
    this.zoom *= change;
    this.offset = this.offset.map((own, at) => from[at] + change * (own - from[at]));
    this.#place();
  }

  #place() {
    if (!this.shape) return;
    const room = [this.node.clientWidth, this.node.clientHeight];
    const whole = [this.shape.width * this.shape.pixel_aspect, this.shape.height];
    const size = whole.map((side) => side * this.zoom * Math.min(room[0] / whole[0], room[1] / whole[1]));
    const slack = size.map((side, at) => Math.max(side - room[at], 0) / 2);
    this.offset = this.offset.map((own, at) => clamp(own, -slack[at], slack[at]));
    const [left, top] = size.map((side, at) => (room[at] - side) / 2 + this.offset[at]);
    Object.assign(this.canvas.style, {
      left: `${left}px`,
      top: `${top}px`,
      width: `${size[0]}px`,
      height: `${size[1]}px`,
    });
    this.outlineBoxes(this.boxes);
  }

  // From the picture's size on screen at this moment, so zoom and window size make no difference.
  #pixelAt(event) {
    const area = this.image.getBoundingClientRect();
    const place = (offset, length, pixels) => Math.round(clamp(offset / length, 0, 1) * pixels);
    return [
      place(event.clientX - area.left, area.width, this.shape.width),
      place(event.clientY - area.top, area.height, this.shape.height),
    ];
  }

  // Gives the box for each later place of the pointer. A handle moves its edge, and any other drag starts a new box.
  #shaping(down) {
    const edge = HANDLES.findIndex((name) => down.target.classList.contains(name));
    const [start, before] = [this.#pixelAt(down), this.boxes[0]?.box];
    return (point) => {
      const [x, y, u, v] = edge < 0 ? [...start, ...point] : before.with(edge, point[edge % 2]);
      return [Math.min(x, u), Math.min(y, v), Math.max(x, u), Math.max(y, v)];
    };
  }

  #press(down) {
    if (!this.shape || this.dragging) return;
    this.dragging = true;
    this.node.setPointerCapture(down.pointerId);
    const drag = this.draws && down.button === 0 && !down.shiftKey ? this.#drawFrom(down) : this.#moveFrom(down);
    this.node.onpointermove = (event) => event.pointerId === down.pointerId && this.shape && drag.move(event);
    this.node.onlostpointercapture = () => {
      this.node.onpointermove = this.node.onlostpointercapture = null;
      this.dragging = false;
      drag.end?.();
    };
  }

  #moveFrom(down) {
    const [x, y] = this.offset;
    const move = (event) => {
      this.offset = [x + event.clientX - down.clientX, y + event.clientY - down.clientY];
      this.#place();
    };
    return { move };
  }

  #drawFrom(down) {
    const boxTo = this.#shaping(down);
    const picture = this.shape;
    let drawn = null;
    this.on.start();
    const move = (event) => {
      const box = boxTo(this.#pixelAt(event));
      const moved = Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) >= SMALLEST_BOX;
      if (picture !== this.shape || !(drawn || moved) || Math.min(box[2] - box[0], box[3] - box[1]) < SMALLEST_BOX)
        return;
      drawn = box;
      this.on.draw(drawn);
    };
    return { move, end: () => drawn && picture === this.shape && this.on.finish(drawn) };
  }
}
