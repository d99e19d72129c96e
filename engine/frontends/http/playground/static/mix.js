// The mixing view: two prompts, and an answer for each alpha of a sweep.

import { AnswerView } from "./answer.js";
import { generate, newAnswer, RequestError, withSeed } from "./api.js";
import { Control } from "./control.js";
import { $, eachFrame, element } from "./dom.js";
import { Runner } from "./runner.js";

// A browser opens 6 connections to a host. One is left for the page's other calls.
const MAX_STREAMS = 5;
const MAX_STEPS = 15;
const SAME = "The same as in the first prompt";

export class Mix {
  omits = ["mix_prompt", "mix_system_prompt", "mix_alpha"];

  constructor({ fields }, settings) {
    this.fields = fields;
    const add = (place, name, schema, options) => {
      const control = new Control("mix", name, schema, { help: "", ...options });
      $(place).append(control.node);
      return control;
    };
    const text = (place, name, label, example, placeholder) =>
      add(place, name, fields[name], { label, example, placeholder });
    this.prompts = [
      text("#mix-first", "system_prompt", "System prompt", "You are a very polite butler."),
      text("#mix-first", "prompt", "Message", "Can you help me?"),
      text("#mix-second", "mix_system_prompt", "System prompt", "You are a grumpy pirate.", SAME),
      text("#mix-second", "mix_prompt", "Message", "", SAME),
    ];
    this.sweep = [
      add("#sweep", "from", { ...fields.mix_alpha, default: 0 }, { label: "Alpha from" }),
      add("#sweep", "to", { ...fields.mix_alpha, default: 1 }, { label: "to" }),
      add("#sweep", "steps", { type: "integer", minimum: 1, maximum: MAX_STEPS, default: 3 }, { label: "Steps" }),
    ];
    this.runner = new Runner($("#mix .run"), settings, [...this.prompts, ...this.sweep]);
    this.runner.attach($("#mix form"), (...run) => this.#run(...run));
  }

  #alphas() {
    const [from, to, steps] = this.sweep.map(({ name, value, field: { min, max } }) => {
      if (value < min || value > max) throw new RequestError(`${name}: should be from ${min} to ${max}`, name);
      return value;
    });
    return Array.from({ length: steps }, (_, at) => Number((from + ((to - from) * at) / (steps - 1 || 1)).toFixed(3)));
  }

  #prompts() {
    const [system, prompt, mixSystem, mixPrompt] = this.prompts;
    if (!prompt.text) throw new RequestError("prompt: is empty", "prompt");
    const second = [mixSystem, mixPrompt].filter(({ text }) => text).map(({ name, text }) => [name, text]);
    if (!second.length) throw new RequestError("Give the second prompt a system prompt or a message.", "mix_prompt");
    return { ...system.entry, prompt: prompt.text, ...Object.fromEntries(second) };
  }

  async #run(signal, settings, report) {
    const shared = withSeed({ ...this.#prompts(), ...settings }, this.fields.seed.default);
    const queue = this.#alphas().map((alpha) => column({ ...shared, mix_alpha: alpha }));
    $("#mix .results").replaceChildren(...queue.map(({ node }) => node));
    $("#mix .empty").hidden = true;
    async function work() {
      while (queue.length) {
        const { request, view } = queue.shift();
        view.answer.status = "running";
        view.draw();
        report(await generate(request, view.answer, signal, eachFrame(() => view.draw())));
        view.draw();
      }
    }
    await Promise.all(Array.from({ length: MAX_STREAMS }, work));
  }
}

function column(request) {
  const view = new AnswerView({ ...newAnswer(), status: "queued" }, () => request);
  const title = `α = ${request.mix_alpha}`;
  const node = element("article", { className: "card", ariaLabel: title });
  node.append(element("div", { className: "card-top" }, element("h3", {}, title)), view.node);
  node.style.setProperty("--alpha", Math.min(1, Math.max(0, request.mix_alpha)));
  return { request, view, node };
}
