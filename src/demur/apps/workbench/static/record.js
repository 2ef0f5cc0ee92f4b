// What stands beside a case's picture: its labels, the model's answer, its details and its history.

import { button, element, facts, heading, muted, note, percent, when } from "./dom.js";
import { className, hasProbability, resultDetails, showHeadline, showTier, tierName } from "./result.js";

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
    showHeadline(node, "waiting", "Blind labelling", "The model's answer is hidden until your label is in.");
  else showTier(node, model, shown.answer);
}

function opinions(model, shown, act) {
  const how = (own) => (own.blind === null ? "" : own.blind ? ", blind" : ", not blind");
  const lines = shown.opinions.map((own) => {
    const by =
      own.by_file && own.blind === null ? `from ${own.author}` : `by ${own.author}, ${when(own.at)}${how(own)}`;
    return element("p", { className: "opinion" }, element("b", {}, className(model, own.label)), ` ${by}`);
  });
  if (!shown.conflict) return lines.length ? lines : muted("No label yet.");
  const choices = [...new Set(shown.opinions.map((own) => own.label))];
  return element(
    "div",
    { className: "verdict fails" },
    element("p", {}, "The labels conflict. The case has none until someone settles it."),
    lines,
    element(
      "div",
      { className: "group wraps" },
      choices.map((name) => button(`Settle as ${className(model, name)}`, () => act.label(name, true))),
    ),
  );
}

function repair(shown, act) {
  const input = element("input", { type: "file", className: "unseen", onchange: () => act.replace(input.files[0]) });
  return [
    element("p", { className: "verdict fails" }, shown.error),
    element("label", { className: "button" }, "Replace this image", input),
  ];
}

function earlierAnswers(model, answers) {
  const said = (own) => tierName(model, own.tier) + (hasProbability(model, own) ? `, ${percent(own.probability)}` : "");
  return (
    answers.length > 0 && [
      heading("Earlier answers"),
      facts(answers.map((own) => [`Model ${own.model.slice(0, 8)}`, said(own)])),
    ]
  );
}

const folded = (title, content) => element("details", {}, element("summary", {}, title), content);

export function record(model, shown, act) {
  const { id, patient, study, lesion, split, extra } = shown.details;
  const known = {
    Patient: patient,
    Study: study,
    Lesion: lesion,
    Split: split,
    File: shown.pictures.map((own) => own.name).join(", "),
  };
  const [first] = shown.pictures;
  return [
    opinions(model, shown, act),
    element(
      "div",
      { className: "group wraps" },
      button("Clear my label", () => act.label(""), { disabled: !shown.own_label }),
      button("Undo", act.undo, { disabled: !shown.can_undo }),
      button(shown.removed ? "Put back" : "Remove case", () => act.remove(!shown.removed)),
    ),
    shown.removed && note("This case is removed. It is exported without its label."),
    shown.plan && muted("A plan chose this case with this box, so the box is fixed."),
    shown.error && repair(shown, act),
    shown.hidden && shown.own_label && !shown.error && element("p", {}, button("Show the model's answer", act.reveal)),
    shown.answer && resultDetails(model, { ...shown.answer, id, box: first.box, frame: first.frame }, act.explain),
    earlierAnswers(model, shown.earlier),
    folded("Details", facts([...Object.entries(known), ...Object.entries(extra)].filter(([, text]) => text))),
    folded(
      "History",
      facts(shown.history.toReversed().map((event) => [when(event.at), `${event.what} (${event.author})`])),
    ),
  ];
}
