// The strip of an exam's images, or of a lesion's views, in the order in which the server gives them.

import * as api from "./api.js";
import { button, element, fill } from "./dom.js";
import { className, sizeText } from "./result.js";

const NO_PART = { no_lesion_found: "No lesion", no_box: "No box" };
const SET_ASIDE = { doppler: "Doppler", wrong_exam: "other exam", blank: "blank", unreadable: "unreadable" };

function caption(shown, frame, at) {
  const on = (lesion) => lesion.sightings.some((own) => own.view === frame.place);
  const lesions = shown.lesions.filter(on);
  const why = frame.fault ? "unreadable" : frame.unused;
  if (why in SET_ASIDE) return { text: `Set aside: ${SET_ASIDE[why]}`, kind: "aside" };
  if (!shown.is_exam || !lesions.length)
    return { text: NO_PART[why] ?? `${shown.is_exam ? "Image" : "View"} ${at + 1}` };
  const numbers = lesions.map((own) => shown.lesions.indexOf(own) + 1).join(", ");
  const isKey = lesions.some((own) => own.sightings[0].view === frame.place);
  return { text: `Lesion ${numbers}`, more: lesions.map(sizeText).filter(Boolean).join(", "), kind: isKey && "key" };
}

export class Strip {
  // The pictures of the open case. They are fetched one after another, so that a new case need not wait for them.
  #pictures = new Map();
  #fetching = Promise.resolve();

  constructor(model, node, choose) {
    Object.assign(this, { model, node, choose });
  }

  clear() {
    this.#pictures = new Map();
    fill(this.node);
  }

  #picture(shown, frame) {
    const key = shown.lesions.flatMap((own) => own.sightings).find((own) => own.view === frame.place);
    const [pictures, query] = [this.#pictures, { small: true, frame: key?.frame ?? null }];
    const name = `${frame.place} ${frame.digest} ${query.frame}`;
    if (!pictures.has(name)) {
      const image = element("img", { alt: "" });
      pictures.set(name, image);
      this.#fetching = this.#fetching
        .then(() => pictures === this.#pictures && api.get(`cases/${frame.number}/views/${frame.view}`, query))
        .then((preview) => preview && image.setAttribute("src", preview.picture))
        .catch(() => {}); // Its caption and the viewer say what is wrong with it.
    }
    return pictures.get(name);
  }

  draw(shown, place) {
    this.node.hidden = !shown.is_exam && shown.frames.length === 1;
    if (this.node.hidden) return;
    const tiles = shown.frames.map((frame, at) => {
      const { text, more, kind } = caption(shown, frame, at);
      const second = [more, shown.is_exam && frame.label && className(this.model, frame.label)].filter(Boolean);
      const [first, rest] = text.split(/(?<=:) /);
      const lines = [first, rest ?? second.join(" · ")].map((line) => element("span", {}, line));
      return button([this.#picture(shown, frame), lines], () => this.choose(frame.place), {
        className: kind || "",
        title: frame.name,
        tabIndex: -1,
        ariaPressed: String(frame.place === place),
      });
    });
    fill(this.node, tiles);
    const current = tiles[shown.frames.findIndex((own) => own.place === place)];
    const left = current.offsetLeft - tiles[0].offsetLeft;
    this.node.scrollLeft = Math.min(
      Math.max(this.node.scrollLeft, left + current.offsetWidth - this.node.clientWidth),
      left,
    );
  }
}
