// A model's Markdown as DOM nodes. HTML in it stays text, and an image becomes a link that loads nothing.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { Marked } from "./vendor/marked.esm.js";
import DOMPurify from "./vendor/purify.es.mjs";

const marked = new Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    image(token) {
      const text = `Image: ${token.text || token.href}`;
      return this.link({ ...token, text, tokens: [{ type: "text", raw: text, text }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

export function renderMarkdown(text) {
  let fragment;
  try {
    fragment = DOMPurify.sanitize(marked.parse(text), ALLOWED);
  } catch {
    // Thousands of nested quotes or lists overflow the parser's stack.
    return element("p", { className: "plain" }, text);
  }
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const block of fragment.querySelectorAll("pre")) {
    const language = block.firstElementChild?.className.replace("language-", "") || "text";
    const copy = copyButton(() => block.textContent.replace(/\n$/, ""));
    const figure = element("figure", { className: "code" }, element("figcaption", {}, language, copy));
    block.replaceWith(figure);
    figure.append(block);
  }
  return fragment;
}
