// A completion as its tokens, coloured by probability, with each one's alternatives on hover or focus.

import { $, element, neighbour } from "./dom.js";

const entries = new WeakMap();

/** A token's bytes as text, with its blanks made visible. Part of a character is shown in hexadecimal. */
export function spell(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes));
    return text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

export class TokenText {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #tokens = [];

  constructor() {
    this.node = element("span", { className: "tokens" });
    const show = (event) => entries.has(event.target) && showAlternatives(event.target);
    for (const name of ["mouseover", "focusin"]) this.node.addEventListener(name, show);
    for (const name of ["mouseout", "focusout"]) this.node.addEventListener(name, hideAlternatives);
    this.node.addEventListener("keydown", (event) => {
      if (event.key === "Escape") hideAlternatives();
      neighbour(this.#tokens, event.target, event)?.focus();
    });
  }

  /** `skip` is how many of the token's bytes the prompt already shows. */
  add(entry, skip = 0) {
    // A character that is split over several tokens is shown on the last of them.
    const text = this.#decoder.decode(Uint8Array.from(entry.bytes.slice(skip)), { stream: true });
    // The whole text is one stop for Tab, and the arrow keys move within it.
    const token = element("span", { className: "token", tabIndex: this.#tokens.length ? -1 : 0 }, text);
    token.style.setProperty("--probability", Math.exp(entry.logprob).toFixed(3));
    entries.set(token, entry);
    this.#tokens.push(token);
    this.node.append(token);
    return token;
  }

  /** Marks what the model wrote and the answer leaves out: special tokens and a stop string. */
  markUnsent(answer) {
    let at = 0;
    for (const token of this.#tokens) {
      const text = token.textContent;
      if (answer.startsWith(text, at)) {
        at += text.length;
        continue;
      }
      const sent = text.startsWith(answer.slice(at)) ? answer.slice(at) : "";
      at += sent.length;
      token.replaceChildren(sent, element("span", { className: "unsent" }, text.slice(sent.length)));
    }
  }
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${value.toFixed(value < 1 ? 2 : 1)}%`;
}

function showAlternatives(token) {
  const chosen = entries.get(token);
  const isChosen = (entry) => entry.token_id === chosen.token_id;
  const listed = chosen.top_logprobs.some(isChosen) ? chosen.top_logprobs : [...chosen.top_logprobs, chosen];
  const rows = listed.map((entry) => {
    const cells = [element("code", {}, spell(entry.bytes)), element("span", {}, percent(entry.logprob))];
    const row = element("div", { className: isChosen(entry) ? "chosen" : "" }, ...cells);
    row.style.setProperty("--probability", Math.exp(entry.logprob).toFixed(3));
    return row;
  });
  hideAlternatives();
  const tip = $("#alternatives");
  tip.replaceChildren(...rows);
  tip.hidden = false;
  token.setAttribute("aria-describedby", tip.id);
  const { left, top, bottom } = token.getBoundingClientRect();
  const fitsBelow = bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(left, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.max(8, fitsBelow ? bottom + 6 : top - tip.offsetHeight - 6)}px`;
}

export function hideAlternatives() {
  $("#alternatives").hidden = true;
  $("[aria-describedby=alternatives]")?.removeAttribute("aria-describedby");
}
