// The model picker, the system prompt and the sampling fields.

import { byId, element } from "./dom.js";

const panel = byId("settings");
const picker = byId("model");
let wanted; // the open chat's model, which the server may not have listed yet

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

// The fields that are filled in, under the API's names, and `system`.
export function readSettings() {
  const filled = [...panel.elements].filter((field) => field.value);
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  const settings = Object.fromEntries(filled.map((field) => [field.name, value(field)]));
  return byId("think").checked ? settings : { ...settings, enable_thinking: false };
}

export function showSettings(settings) {
  for (const field of panel.elements) field.value = settings[field.name] ?? "";
  byId("think").checked = settings.enable_thinking ?? true;
}

function showPanel(shown) {
  panel.hidden = !shown;
  byId("show-settings").ariaExpanded = shown;
}

picker.addEventListener("change", () => (wanted = picker.value));
byId("show-settings").addEventListener("click", () => showPanel(panel.hidden));
// The browser can only point at a bad value that is on screen.
panel.addEventListener("invalid", () => showPanel(true), { capture: true });
