// The chat view. A turn is a user's text and images, or an answer with the fields that it was asked with.

import { AnswerView } from "./answer.js";
import { generate, newAnswer } from "./api.js";
import { copyButton } from "./clipboard.js";
import { Composer, onEnter } from "./composer.js";
import { Control } from "./control.js";
import { $, button, eachFrame, element, say } from "./dom.js";
import { imageUrls, keepImages, showImages } from "./images.js";
import { Runner } from "./runner.js";
import { load, save } from "./storage.js";

// A reader who has scrolled further up than this isn't pulled down by new text.
const FOLLOW_PIXELS = 60;

export class Chat {
  omits = [];
  #turns = load("turns", []).filter((turn) => typeof turn?.text === "string");

  constructor(model, settings) {
    const options = { placeholder: "Instructions that come before the conversation", help: "" };
    this.system = new Control("chat", "system_prompt", model.fields.system_prompt, options);
    $("#system").append(this.system.node);
    $("#system").oninput = () => say($("#system-preview"), this.system.text);
    say($("#system-preview"), this.system.text);
    this.runner = new Runner($("#send"), settings, [this.system]);
    this.composer = new Composer(model.takes_images, this.runner, (turn) => this.#send(turn));
    for (const suggestion of $("#suggestions").children) {
      suggestion.onclick = () => this.#answer([{ role: "user", text: suggestion.textContent, images: [] }]);
    }
    $("#new-chat").onclick = () => {
      this.runner.stop();
      this.#replace([]);
      keepImages(this.composer.images);
      this.composer.focus();
    };
    for (const turn of this.#turns) if (turn.status === "running") turn.status = "stopped";
    // Leaving the page cuts the stream, which would otherwise be stored as a lost connection.
    addEventListener("beforeunload", () => this.runner.stop());
    addEventListener("pagehide", () => this.runner.busy && this.#save());
  }

  async restore() {
    await keepImages(this.#turns.flatMap((turn) => turn.images ?? []));
    this.#draw();
  }

  shown() {
    $("#chat-scroll").scrollTop = $("#chat-scroll").scrollHeight;
  }

  #send(turn) {
    this.#answer([...this.#turns, turn], () => this.composer.clear());
  }

  /** Makes `turns` the conversation, and answers its last. Nothing changes if a setting can't be read. */
  #answer(turns, onStart) {
    this.runner.run(async (signal, settings, report) => {
      const answer = { role: "assistant", ...newAnswer(), fields: { ...this.system.entry, ...settings } };
      onStart?.();
      const view = this.#replace([...turns, answer]);
      this.shown();
      this.composer.focus();
      const draw = () => following(() => view.draw());
      $("#turns").classList.add("busy");
      report(await generate(this.#request(answer), answer, signal, eachFrame(draw)));
      $("#turns").classList.remove("busy");
      draw();
      this.#save();
    });
  }

  #request(answer) {
    const earlier = this.#turns.slice(0, this.#turns.indexOf(answer));
    return { messages: earlier.filter((turn) => turn.text || turn.images?.length).map(toMessage), ...answer.fields };
  }

  #replace(turns) {
    this.#turns = turns;
    this.#save();
    return this.#draw();
  }

  #save() {
    const saved = save("turns", this.#turns);
    say($("#composer-error"), saved ? null : "This browser won't store the conversation, so a reload will lose it.");
  }

  /** Returns the view of the last turn. */
  #draw() {
    const views = this.#turns.map((turn, at) => (turn.role === "user" ? this.#question(turn) : this.#reply(turn, at)));
    const articles = views.map(({ node }, at) => {
      const { role } = this.#turns[at];
      return element("article", { className: `turn ${role}`, ariaLabel: role === "user" ? "You" : "The model" }, node);
    });
    $("#turns").replaceChildren(...articles);
    $("#chat-empty").hidden = views.length > 0;
    $("#new-chat").disabled = views.length === 0;
    return views.at(-1);
  }

  #question(turn) {
    const images = showImages(element("div", { className: "images" }), turn.images, false);
    const bubble = element("div", { className: "bubble" }, images, element("p", { className: "text plain" }, turn.text));
    const actions = element("div", { className: "actions" }, this.#editButton(turn));
    return { node: element("div", {}, bubble, actions) };
  }

  #reply(turn, at) {
    const isLast = at === this.#turns.length - 1;
    const retry = isLast && button("Retry", () => this.#answer(this.#turns.slice(0, at)));
    const actions = [retry, this.#editButton(turn), copyButton(() => turn.text, "quiet needs-text")];
    return new AnswerView(turn, () => this.#request(turn), { actions });
  }

  #editButton(turn) {
    return button("Edit", () => this.#edit(turn), "quiet edit needs-text");
  }

  /** An edited question is asked again, in place of all that followed it. An edited answer is only saved. */
  #edit(turn) {
    const at = this.#turns.indexOf(turn);
    const isQuestion = turn.role === "user";
    const images = [...(turn.images ?? [])];
    const input = element("textarea", { value: turn.text, ariaLabel: "Edit the message" });
    const close = () => {
      this.#draw();
      $("#turns").children[at].querySelector(".edit").focus();
    };
    const submit = () => {
      if (!input.value.trim() && !images.length) return;
      if (isQuestion) return this.#answer([...this.#turns.slice(0, at), { ...turn, text: input.value, images }]);
      Object.assign(turn, { text: input.value, status: "done", summary: undefined, error: undefined });
      this.#save();
      close();
    };
    onEnter(input, submit);
    const buttons = [button("Cancel", close), button(isQuestion ? "Save and send" : "Save", submit, "primary")];
    const editor = element(
      "div",
      { className: "editor" },
      showImages(element("div", { className: "images" }), images, true),
      input,
      element("div", { className: "actions" }, ...buttons),
    );
    editor.addEventListener("keydown", (event) => event.key === "Escape" && close());
    $("#turns").children[at].replaceChildren(editor);
    input.focus();
  }
}

function toMessage({ role, text, images = [] }) {
  const parts = imageUrls(images).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
}

function following(change) {
  const scroll = $("#chat-scroll");
  const atEnd = scroll.scrollHeight - scroll.scrollTop - scroll.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) scroll.scrollTop = scroll.scrollHeight;
}
