// One question and its reply, on screen.

import { thumbnail } from "./attachments.js";
import { button, copyButton, element, submitOnEnter } from "./dom.js";
import { showMarkdown } from "./markdown.js";

export class TurnView {
  #turn;
  #ask;
  #question = element("article", { className: "user" });
  #summary = element("summary");
  #thoughts = element("div");
  #folded = element("details", {}, this.#summary, this.#thoughts);
  #answer = element("div", { className: "answer" });
  #note = element("p", { className: "note" });
  #edit = button("Edit", () => this.#startEditing());
  #copy = copyButton("Copy reply", () => this.#turn.answer);
  #again = button("", () => this.#ask(this.#turn.question));
  #actions = element("div", { className: "actions" }, this.#copy, this.#again);
  node = element("section", {}, this.#question, element("div", { className: "actions own" }, this.#edit),
    element("article", { className: "assistant" }, this.#folded, this.#answer, this.#note, this.#actions));

  // `ask(question)` asks again from this turn.
  constructor(turn, ask) {
    this.#turn = turn;
    this.#ask = ask;
    this.#question.append(...(turn.images ?? []).map(thumbnail), turn.question);
  }

  draw(writing) {
    const { reasoning, answer, note, failed } = this.#turn;
    this.#folded.hidden = !reasoning;
    this.#summary.textContent = writing && !answer ? "Thinking…" : "Reasoning";
    this.#thoughts.textContent = reasoning;
    showMarkdown(this.#answer, answer);
    const waiting = reasoning || answer ? "" : "Waiting for the first token…";
    this.#note.textContent = writing ? waiting : note;
    this.#note.classList.toggle("failed", failed);
    this.#actions.hidden = writing;
    this.#copy.hidden = !answer;
    this.#again.textContent = failed ? "Retry" : "Regenerate";
  }

  #startEditing() {
    const field = element("textarea", { value: this.#turn.question, rows: 4, ariaLabel: "Your question" });
    const cancel = button("Cancel", () => {
      form.replaceWith(this.#question);
      this.#edit.hidden = false;
    });
    const controls = element("div", { className: "controls" }, cancel, element("button", { className: "primary" }, "Ask again"));
    const form = element("form", {}, field, controls);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (field.value.trim()) this.#ask(field.value);
    });
    submitOnEnter(field);
    this.#question.replaceWith(form);
    this.#edit.hidden = true;
    field.focus();
  }
}
