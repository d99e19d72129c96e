// One answer on the page: its reasoning, text, state and speed. Every view shows its answers with this.

import { openCopyDialog } from "./copy-dialog.js";
import { button, element, say } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

export class AnswerView {
  #drawn = "";

  /** `body` is for a view that draws the text itself. `actions` are more buttons. */
  constructor(answer, getRequest, { body, actions = [] } = {}) {
    this.answer = answer;
    this.markdown = body ? null : element("div", { className: "text markdown" });
    this.foldLabel = element("summary");
    this.reasoning = element("p", { className: "plain" });
    this.fold = element("details", { className: "reasoning" }, this.foldLabel, this.reasoning);
    this.calls = element("pre", { className: "calls" });
    this.waiting = element("p", { className: "waiting" });
    this.note = element("p", { className: "note" });
    this.error = element("p", { className: "error" });
    this.stats = element("p", { className: "stats" });
    const copyAs = button("Copy as…", () => openCopyDialog(getRequest()));
    this.footer = element("footer", {}, this.stats, element("div", { className: "actions" }, ...actions, copyAs));
    const parts = [this.fold, body ?? this.markdown, this.calls, this.waiting, this.note, this.error, this.footer];
    this.node = element("div", { className: "answer" }, ...parts);
    this.draw();
  }

  draw() {
    const { status, text, reasoning, summary, error } = this.answer;
    const active = status === "running" || status === "queued";
    this.node.dataset.status = status;
    this.node.ariaBusy = active;
    this.fold.hidden = !reasoning;
    say(this.reasoning, reasoning.trim());
    const count = summary?.reasoning_tokens ? ` · ${summary.reasoning_tokens} tokens` : "";
    say(this.foldLabel, active && !text ? "Thinking…" : `Reasoning${count}`);
    if (this.markdown && text !== this.#drawn) this.markdown.replaceChildren(renderMarkdown(text));
    this.#drawn = text;
    say(this.calls, summary?.tool_calls?.map((call) => `${call.function.name}(${call.function.arguments})`).join("\n"));
    const waitingFor = status === "queued" ? "Waiting its turn" : "Waiting for the first token";
    say(this.waiting, active && !text && !reasoning ? waitingFor : null);
    say(this.note, note(this.answer));
    say(this.error, error);
    this.footer.hidden = active;
    this.stats.replaceChildren(...(summary ? stats(summary) : []).map((item) => element("span", {}, item)));
  }
}

function note({ status, text, summary }) {
  if (status === "stopped") return "Stopped.";
  if (!summary) return null;
  const notes = [summary.warning ?? (summary.finish_reason === "length" && "Cut off at the token limit.")];
  if (!text && summary.finish_reason === "stop") notes.push("The model wrote no text.");
  if (summary.dropped_messages) notes.push(`Earlier messages left out to fit the context: ${summary.dropped_messages}.`);
  return notes.filter(Boolean).join(" ");
}

function stats({ tokens_per_second, time_to_first_token: first, completion_tokens: count, seed }) {
  return [
    `${tokens_per_second.toFixed(1)} tokens/s`,
    `${first < 1 ? `${Math.round(first * 1000)} ms` : `${first.toFixed(1)} s`} to first token`,
    count === 1 ? "1 token" : `${count} tokens`,
    `seed ${seed}`,
  ];
}
