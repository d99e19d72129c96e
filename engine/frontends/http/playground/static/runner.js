// A view's one run at a time: its button, its stop, and putting its error beside the field at fault.

import { RequestError } from "./api.js";
import { $ } from "./dom.js";

export class Runner {
  #aborter = null;

  /** `controls` are the view's own. */
  constructor(button, settings, controls) {
    this.button = button;
    this.label = button.textContent;
    this.settings = settings;
    this.controls = controls;
  }

  get busy() {
    return this.#aborter !== null;
  }

  stop() {
    this.#aborter?.abort();
  }

  /** `work` gets an abort signal, the settings' fields and a function to report errors to. */
  async run(work) {
    if (this.busy) return;
    const controls = [...this.controls, ...this.settings.controls];
    for (const control of controls) control.showError(null);
    let outcome = "The answer is complete.";
    const report = (error) => {
      if (!error) return;
      outcome = error.message;
      controls.find((control) => control.name === error.field)?.showError(error.message);
    };
    const { signal } = (this.#aborter = new AbortController());
    this.button.textContent = "Stop";
    $("#announcer").textContent = "";
    try {
      await work(signal, this.settings.read(), report);
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      report(error);
    } finally {
      this.#aborter = null;
      this.button.textContent = this.label;
      $("#announcer").textContent = signal.aborted ? "Stopped." : outcome;
    }
  }

  /** Runs `work` on the form's button and on Ctrl+Enter. During a run, the button stops it. */
  attach(form, work) {
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.busy) this.stop();
      else this.run(work);
    };
    form.onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.run(work);
    };
  }
}
