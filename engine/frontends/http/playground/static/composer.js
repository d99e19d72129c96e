// The box in which the next message is written, with its images.

import { $, say } from "./dom.js";
import { addImage, showImages } from "./images.js";
import { load, save } from "./storage.js";

// A touch keyboard has no Shift+Enter, and opens over the answer whenever the box gets the focus.
const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function onEnter(input, submit) {
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
    event.preventDefault();
    submit();
  });
}

export class Composer {
  images = [];
  #input = $("#message");

  constructor(takesImages, runner, onSend) {
    const send = () => {
      const text = this.#input.value;
      if (text.trim() || this.images.length) onSend({ role: "user", text, images: this.images });
    };
    this.#input.value = load("draft", "");
    this.#input.addEventListener("input", () => save("draft", this.#input.value));
    onEnter(this.#input, send);
    $("#composer").onsubmit = (event) => {
      event.preventDefault();
      if (runner.busy) runner.stop();
      else send();
    };
    if (takesImages) this.#acceptImages();
  }

  focus() {
    if (!isTouch()) this.#input.focus();
  }

  clear() {
    this.#input.value = "";
    save("draft", "");
    this.images = [];
    showImages($("#attachments"), this.images, true);
  }

  #acceptImages() {
    const take = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    $("#attach").hidden = false;
    $("#attach").onclick = () => $("#files").click();
    $("#files").onchange = (event) => {
      take(event, event.target.files);
      event.target.value = "";
    };
    this.#input.onpaste = (event) => take(event, event.clipboardData.files);
    $("#chat").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    $("#chat").addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  }

  async #attach(files) {
    const refused = [];
    for (const file of files) {
      const id = file.type.startsWith("image/") && (await addImage(file).catch(() => null));
      if (id) this.images.push(id);
      else refused.push(file.name);
    }
    say($("#composer-error"), refused.length ? `${refused.join(", ")} can't be read as an image.` : null);
    showImages($("#attachments"), this.images, true);
  }
}
