// The raw completion view. With healing, the prompt runs both ways under one seed.

import { AnswerView } from "./answer.js";
import { generate, getJson, newAnswer, RequestError, withSeed } from "./api.js";
import { Control } from "./control.js";
import { $, element, say } from "./dom.js";
import { Runner } from "./runner.js";
import { THINKING_FIELDS } from "./settings.js";
import { load, save } from "./storage.js";
import { hideAlternatives, spell, TokenText } from "./tokens.js";

const ALTERNATIVES = 5;
const CHAT_FIELDS = ["truncate_history", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs",
  "add_generation_prompt", "continue_final_message", "mix_system_prompt", "answer_prefix"];

export class Completion {
  omits = ["token_healing", ...CHAT_FIELDS, ...THINKING_FIELDS];

  constructor({ fields }, settings) {
    this.fields = fields;
    const prompt = { label: "Prompt", help: "", placeholder: "Text to continue", example: "The link is http:" };
    this.prompt = new Control("completion", "prompt", fields.prompt, prompt);
    const healing = { label: "Token healing", help: "", example: "true" };
    this.healing = new Control("completion", "token_healing", fields.token_healing, healing);
    this.healing.node.title = fields.token_healing.description;
    $("#completion-prompt").append(this.prompt.node);
    $("#completion-healing").append(this.healing.node);
    $("#colour").checked = load("colour", true);
    $("#colour").onchange = () => {
      save("colour", $("#colour").checked);
      this.shown();
    };
    this.runner = new Runner($("#completion .run"), settings, [this.prompt, this.healing]);
    this.runner.attach($("#completion form"), (...run) => this.#complete(...run));
  }

  shown() {
    $("#completion").classList.toggle("coloured", $("#colour").checked);
    $("#legend").hidden = !$("#colour").checked || !$("#completion .card");
  }

  async #complete(signal, settings, report) {
    if (!this.prompt.text) throw new RequestError("prompt: is empty", "prompt");
    const logprobs = this.fields.logprobs.default ?? ALTERNATIVES;
    const raw = { prompt: this.prompt.text, prompt_template: "{prompt}", logprobs, ...settings };
    const plain = { ...withSeed(raw, this.fields.seed.default), token_healing: false };
    // The prompt's ids tell which token healing took back.
    const healed = { ...plain, token_healing: true, return_token_ids: true };
    const cards = this.healing.value
      ? [new Card("Without healing", plain), new Card("With healing", healed)]
      : [new Card("Completion", plain)];
    hideAlternatives();
    $("#completion .results").replaceChildren(...cards.map((card) => card.node));
    $("#completion .empty").hidden = true;
    this.shown();
    await Promise.all(cards.map(async (card) => report(await card.run(signal))));
  }
}

class Card {
  #answer = newAnswer();
  #tokens = new TokenText();
  #removed = null;

  constructor(title, request) {
    this.request = request;
    this.prompt = element("span", { className: "prompt" }, request.prompt);
    this.change = element("p", { className: "healing hint", hidden: true });
    const body = element("p", { className: "text raw" }, this.prompt, this.#tokens.node);
    this.view = new AnswerView(this.#answer, () => request, { body });
    const header = element("div", { className: "card-top" }, element("h3", {}, title), this.change);
    this.node = element("article", { className: "card", ariaLabel: title }, header, this.view.node);
  }

  async run(signal) {
    const error = await generate(this.request, this.#answer, signal, (chunk) => this.#add(chunk));
    if (this.#answer.summary) this.#tokens.markUnsent(this.#answer.text);
    this.view.draw();
    return error;
  }

  async #add({ logprobs = [], prompt_token_ids: ids }) {
    if (ids && this.request.token_healing) this.#removed = (await getJson(`playground/tokens/${ids.at(-1)}`)).bytes;
    for (const entry of logprobs) {
      if (this.#removed) this.#addHealed(entry, this.#removed);
      else this.#tokens.add(entry);
      this.#removed = null;
    }
    this.view.draw();
  }

  #addHealed(entry, removed) {
    if (!removed.length || removed.some((byte, at) => entry.bytes[at] !== byte)) {
      say(this.change, "The prompt ends in a control token, so there was nothing to heal.");
      this.#tokens.add(entry);
      return;
    }
    this.#tokens.add(entry, removed.length).classList.add("healed");
    const [before, after] = [removed, entry.bytes].map((bytes) => element("code", {}, spell(bytes)));
    const chose = entry.bytes.length === removed.length ? [" and chose it again"] : [" and chose ", after];
    this.change.replaceChildren("Took back ", before, ...chose);
    this.change.hidden = false;
    // Where the token is part of a character, the whole character is marked.
    const characters = [...this.request.prompt];
    let tail = "";
    while (characters.length && new TextEncoder().encode(tail).length < removed.length) tail = characters.pop() + tail;
    this.prompt.replaceChildren(characters.join(""), element("span", { className: "healed" }, tail));
  }
}
