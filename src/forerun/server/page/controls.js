// The page's controls. Their values outlast a reload, until the tab is closed.
import { element } from "./dom.js";

const DOUBLE_TAP_MS = 400;
const KEPT = ["key", "system", "temperature", "max-tokens", "think", "colour", "compare", "prompt"];

export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

const stored = (id) => sessionStorage.getItem(`forerun-${id}`);
const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");

export function keep() {
  for (const id of KEPT) sessionStorage.setItem(`forerun-${id}`, ui[id][stateOf(ui[id])] || "");
  if (ui.model.value) sessionStorage.setItem("forerun-model", ui.model.value);
}

// Gives the name of the chosen model if that is no longer among them.
export function offerModels(names) {
  const shown = ui.model.value;
  const chosen = shown || stored("model");
  if (JSON.stringify(names) === JSON.stringify([...ui.model.options].map((option) => option.value))) return "";
  ui.model.replaceChildren(...names.map((name) => Object.assign(element("option", "", name), { value: name })));
  ui.model.value = names.includes(chosen) ? chosen : names[0];
  return names.includes(shown) ? "" : shown;
}

export function askForKey() {
  ui["key-problem"].textContent = ui.key.value ? "That key is wrong." : "This server needs an API key.";
  if (!ui.settings.open) ui.settings.showModal();
  ui.key.focus();
  ui.key.select(); // so that typing replaces it
}

export function settings() {
  const number = (input) => (input.value && input.validity.valid ? input.valueAsNumber : undefined);
  return {
    model: ui.model.value || undefined,
    temperature: number(ui.temperature),
    max_tokens: number(ui["max-tokens"]),
    think: ui.think.value ? ui.think.value === "true" : undefined,
  };
}

// A narrow header has no room for the switches.
const narrow = matchMedia("(max-width: 60rem)");
const placeSwitches = () => (narrow.matches ? ui["narrow-switches"].append(ui.switches) : ui.model.after(ui.switches));
narrow.addEventListener("change", placeSwitches);
placeSwitches();

for (const id of KEPT) if (stored(id) !== null) ui[id][stateOf(ui[id])] = stored(id);
document.addEventListener("input", keep);
ui["open-settings"].addEventListener("click", () => ui.settings.showModal());

// Send and Stop take each other's place, so the second click of two would undo the first.
let clickedAt = -Infinity;
ui.composer.addEventListener(
  "click",
  (event) => {
    if (!event.detail || event.target === ui.prompt) return; // a key's click has no count
    const isSecond = event.detail > 1 || event.timeStamp - clickedAt < DOUBLE_TAP_MS;
    clickedAt = event.timeStamp;
    if (!isSecond) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

// A phone has no Shift+Enter, so there Enter starts a line.
ui.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  ui.composer.requestSubmit();
});
