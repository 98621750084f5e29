// The model picker, the system prompt and the sampling fields.

import { byId, element } from "./dom.js";

const panel = byId("settings");
const picker = byId("model");
let wanted; // the open chat's model, which the server may not have listed yet
let thinking; // undefined until the user touches the box, which meanwhile shows the server's default

export const chosenModel = () => picker.value || wanted;

export function chooseModel(name) {
  wanted = name;
  if ([...picker.options].some((option) => option.value === name)) picker.value = name;
}

export function listModels(names) {
  if (names.join("\n") === [...picker.options].map((option) => option.value).join("\n")) return;
  picker.replaceChildren(...names.map((value) => element("option", { value }, value)));
  picker.hidden = false;
  chooseModel(wanted);
}

export function offerThinking(offered, byDefault) {
  byId("think-label").hidden = !offered;
  byId("think").checked = thinking ?? byDefault;
}

// What the box shows, since a template's own default may be either.
export const shownThinking = () => (byId("think-label").hidden ? undefined : byId("think").checked);

// The fields that are filled in, under the API's names, and `system`.
export function readSettings() {
  const filled = [...panel.elements].filter((field) => field.value);
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  const settings = Object.fromEntries(filled.map((field) => [field.name, value(field)]));
  return { ...settings, enable_thinking: thinking };
}

export function showSettings(settings) {
  for (const field of panel.elements) field.value = settings[field.name] ?? "";
  thinking = settings.enable_thinking;
  byId("think").checked = thinking ?? byId("think").checked;
}

function showPanel(shown) {
  panel.hidden = !shown;
  byId("show-settings").ariaExpanded = shown;
}

byId("think").addEventListener("change", ({ target }) => (thinking = target.checked));
picker.addEventListener("change", () => (wanted = picker.value));
byId("show-settings").addEventListener("click", () => showPanel(panel.hidden));
// The browser can only point at a bad value that is on screen.
panel.addEventListener("invalid", () => showPanel(true), { capture: true });
