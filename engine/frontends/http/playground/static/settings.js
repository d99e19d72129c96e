// The panel that has a control for each request field. A field that this file doesn't name goes under "More settings".

import { Control } from "./control.js";
import { $, say } from "./dom.js";

const COMMON = ["lora", "thinking", "max_thinking_tokens", "max_new_tokens", "temperature", "top_p", "top_k", "min_p",
  "repetition_penalty", "seed", "stop"];
// Each view makes the prompt in its own way.
const PROMPT_FIELDS = ["prompt", "messages", "images", "system_prompt", "prompt_template", "prompt_token_ids"];
export const THINKING_FIELDS = ["thinking", "max_thinking_tokens", "include_reasoning"];

export class Settings {
  #controls = [];
  #omitted = [];

  constructor(model) {
    const hasAdapters = model.adapters.length || model.takes_other_adapters;
    const absent = [...PROMPT_FIELDS, ...(model.thinks ? [] : THINKING_FIELDS), ...(hasAdapters ? [] : ["lora"])];
    for (const name of new Set([...COMMON, ...Object.keys(model.fields)])) {
      if (absent.includes(name)) continue;
      const control = name === "lora" ? adapterControl(model) : new Control("settings", name, model.fields[name]);
      $(COMMON.includes(name) ? "#common" : "#more").append(control.node);
      this.#controls.push(control);
    }
    $("#settings").addEventListener("input", () => this.#draw());
    $("#settings").addEventListener("reveal", () => {
      $("#filter").value = "";
      this.#draw();
      openPanel(true);
    });
    $("#settings-toggle").onclick = () => openPanel(!$("#settings").classList.contains("open"));
    $("#settings").addEventListener("keydown", (event) => event.key === "Escape" && openPanel(false));
    $("#reset").onclick = () => {
      for (const control of this.#controls) control.reset();
      this.#draw();
    };
  }

  /** Hides the fields that the current view sets itself, or has no use for. */
  omit(names) {
    this.#omitted = names;
    this.#draw();
  }

  get controls() {
    return this.#controls.filter((control) => !this.#omitted.includes(control.name));
  }

  /** The fields that differ from their defaults. Throws a `RequestError` for one that can't be read. */
  read() {
    return Object.assign({}, ...this.controls.map((control) => control.entry));
  }

  #draw() {
    const query = $("#filter").value.trim().toLowerCase().replaceAll("_", " ");
    const matches = ({ name, field }) => `${name} ${field.help}`.toLowerCase().replaceAll("_", " ").includes(query);
    const shown = this.controls.filter(matches);
    for (const control of this.#controls) control.node.hidden = !shown.includes(control);
    const isMore = (control) => !COMMON.includes(control.name);
    $("#more").hidden = !shown.some(isMore);
    $("#more").open ||= Boolean(query);
    $("#no-match").hidden = shown.length > 0;
    const changed = this.controls.filter((control) => isMore(control) && control.changed).length;
    say($("#more-changed"), changed ? `${changed} changed` : null);
  }
}

function adapterControl({ fields, adapters, takes_other_adapters }) {
  if (takes_other_adapters) return new Control("settings", "lora", fields.lora, { suggestions: adapters });
  const anyOf = [{ type: "string", enum: ["", ...adapters] }];
  return new Control("settings", "lora", { ...fields.lora, anyOf, default: fields.lora.default ?? "" });
}

/** On a narrow screen the panel covers the view, and so opens only when it is wanted. */
function openPanel(open) {
  if (!open && $("#settings").contains(document.activeElement)) $("#settings-toggle").focus();
  $("#settings").classList.toggle("open", open);
  $("#settings-toggle").setAttribute("aria-expanded", open);
}
