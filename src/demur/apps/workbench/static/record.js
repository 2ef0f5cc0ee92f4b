// What stands beside a case's picture: its labels, the model's answer, its details and its history.

import { amount, button, element, facts, failure, folded, heading, muted, note, percent, when } from "./dom.js";
import {
  className,
  hasProbability,
  lesionList,
  resultDetails,
  showHeadline,
  showTier,
  sizeText,
  tierName,
} from "./result.js";

const HIDDEN = "The model's answer and other labels are hidden until your label is in.";
const WAS_SEEN = "You have seen answers that cover this case, so your label will not count as blind.";
const WAITS = { receiving: "More images of this study may come.", triage: "The exam is being triaged." };

// Where classes are called 0 and 1, those are their keys.
export function labelKeys(classes) {
  const ownDigits = classes.every((name) => /^\d$/.test(name));
  return new Map(classes.slice(0, ownDigits ? 10 : 9).map((name, at) => [ownDigits ? name : String(at + 1), name]));
}

export function labelButtons(model, shown, act) {
  const keyOf = new Map([...labelKeys(model.classes)].map(([key, name]) => [name, key]));
  return model.classes.map((name) => {
    const key = keyOf.has(name) && element("kbd", { ariaHidden: "true" }, keyOf.get(name));
    return button([key, className(model, name)], () => act.label(name), {
      ariaPressed: String(shown.own_label === name),
    });
  });
}

export function headline(node, model, shown) {
  if (shown.error)
    showHeadline(node, "failed", shown.absent ? "✕ Image missing" : "✕ Not triaged", "The cause is given below.");
  else if (shown.hidden)
    showHeadline(node, "waiting", "Blind labelling", shown.was_seen && !shown.own_label ? WAS_SEEN : HIDDEN);
  else if (shown.waits) showHeadline(node, "waiting", "No answer yet", WAITS[shown.waits]);
  else showTier(node, model, shown.answer);
}

function opinions(model, shown, settle) {
  const how = (own) =>
    (own.blind === null ? "" : own.blind ? ", blind" : ", not blind") +
    (own.revised ? ", after seeing another label" : "");
  const lines = shown.opinions.map((own) => {
    const by =
      own.by_file && own.blind === null ? `from ${own.author}` : `by ${own.author}, ${when(own.at)}${how(own)}`;
    const [name, source] = [element("b", {}, className(model, own.label)), own.source && ` (${own.source})`];
    const givesWay = !shown.conflict && own.label !== shown.label && ". It gives way to the result.";
    return element("p", { className: "opinion" }, name, source, ` ${by}`, givesWay);
  });
  if (!shown.conflict) return lines;
  const choices = [...new Set(shown.opinions.map((own) => own.label))];
  return element(
    "div",
    { className: "verdict fails" },
    element("p", {}, "The labels conflict. The case has none until someone settles it."),
    lines,
    element(
      "div",
      { className: "group wraps" },
      choices.map((name) => button(`Settle as ${className(model, name)}`, () => settle(name))),
    ),
  );
}

function repair(text, act) {
  const input = element("input", { type: "file", className: "unseen", onchange: () => act.replace(input.files[0]) });
  return [failure(text), element("label", { className: "button" }, "Replace this image", input)];
}

function earlierAnswers(model, answers) {
  const said = (own) => tierName(model, own.tier) + (hasProbability(own) ? `, ${percent(own.probability)}` : "");
  return (
    answers.length > 0 && [
      heading("Earlier answers"),
      facts(answers.map((own) => [`Model ${own.model.slice(0, 8)}`, said(own)])),
    ]
  );
}

// The image of an exam that is in the viewer.
function ofTheImage(model, frame, act) {
  const labels = model.classes.map((name) =>
    button(className(model, name), () => act.labelImage(frame.own_label === name ? "" : name), {
      ariaPressed: String(frame.own_label === name),
      ariaLabel: `This image: ${className(model, name)}`,
    }),
  );
  const drawn = frame.drawn.map((own) => [sizeText(own), own.probability !== null && percent(own.probability)]);
  return [
    heading("This image"),
    muted(frame.name),
    frame.fault ? repair(frame.fault, act) : frame.unused && note(`Not in the score: ${model.reasons[frame.unused]}.`),
    drawn.flat().some(Boolean) && note(`The drawn box by itself: ${drawn.flat().filter(Boolean).join(", ")}.`),
    element("div", { className: "group wraps" }, element("span", { className: "muted" }, "Its lesion's label"), labels),
    opinions(model, frame, (name) => act.labelImage(name, true)),
    frame.removed && button("Put this image back", act.putImageBack),
    earlierAnswers(model, frame.earlier),
  ];
}

function noLabel(shown) {
  const labelled = shown.is_exam ? shown.frames.filter((own) => own.view === 0 && own.opinions.length).length : 0;
  return muted(
    labelled ? `The exam has no label yet. Labels on ${amount(labelled, "image")} are not its own.` : "No label yet.",
  );
}

// `unsaved` says why the last change to this case was not saved, if it was not.
export function record(model, shown, frame, unsaved, act) {
  const { id, patient, date, accession, side, lesion, split, extra } = shown.details;
  const files = !shown.is_exam && shown.frames.map((own) => own.name).join(", ");
  const known = {
    Patient: patient,
    Date: date,
    Accession: accession,
    Side: side,
    Lesion: lesion,
    Split: split,
    File: files,
  };
  const asked = shown.is_exam ? { id } : { id, box: frame.box, frame: frame.frame };
  return [
    unsaved && failure(`Not saved: ${unsaved.replace("Not saved: ", "")}`),
    shown.opinions.length ? opinions(model, shown, (name) => act.label(name, true)) : noLabel(shown),
    element(
      "div",
      { className: "group wraps" },
      button("Clear my label", () => act.label(""), { disabled: !shown.own_label }),
      button("Undo", act.undo, { disabled: !shown.can_undo }),
      button(shown.removed ? "Put back" : `Remove ${shown.is_exam ? "exam" : "case"}`, () =>
        act.remove(!shown.removed),
      ),
    ),
    shown.removed && note("This case is removed. It is exported without its label."),
    shown.plan && muted("A plan chose this case as it is, so its boxes are fixed."),
    shown.error && (shown.is_exam ? shown.error !== frame.fault && failure(shown.error) : repair(shown.error, act)),
    shown.hidden && shown.own_label && !shown.error && element("p", {}, button("Show the model's answer", act.reveal)),
    lesionList(shown.lesions, act.show),
    shown.is_exam && ofTheImage(model, frame, act),
    shown.answer && resultDetails(model, { ...shown.answer, ...asked }, act.explain),
    earlierAnswers(model, shown.earlier),
    folded("Details", facts([...Object.entries(known), ...Object.entries(extra)].filter(([, text]) => text))),
    shown.history.length > 0 &&
      folded(
        "History",
        facts(shown.history.toReversed().map((event) => [when(event.at), `${event.what} (${event.author})`])),
      ),
  ];
}
