// Starts the page: asks the server about its model, and then builds the settings and the views.

import { getJson } from "./api.js";
import { Chat } from "./chat.js";
import { Completion } from "./completion.js";
import { watchHealth } from "./connection.js";
import { setUpCopyDialog } from "./copy-dialog.js";
import { $, element, tabs } from "./dom.js";
import { Mix } from "./mix.js";
import { Settings } from "./settings.js";
import { setUpTheme } from "./theme.js";
import { hideAlternatives } from "./tokens.js";

const RETRY_MS = 1500;

async function loadModel() {
  for (;;) {
    watchHealth();
    try {
      return await getJson("playground/model");
    } catch {
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

setUpTheme();
const model = await loadModel();
const context = element("span", { className: "context" }, `${model.context.toLocaleString("en")} tokens`);
const slash = model.name.lastIndexOf("/") + 1;
const owner = element("span", { className: "owner" }, model.name.slice(0, slash));
$("#model").append(element("span", { className: "name", title: model.name }, owner, model.name.slice(slash)), context);
setUpCopyDialog(model);

const settings = new Settings(model);
const views = {
  chat: new Chat(model, settings),
  completion: new Completion(model, settings),
  mix: new Mix(model, settings),
};
const names = Object.keys(views);
await views.chat.restore();

let current;
const select = tabs($("#tabs"), (index) => {
  current = views[names[index]];
  for (const name of names) $(`#${name}`).hidden = name !== names[index];
  history.replaceState(null, "", `#${names[index]}`);
  hideAlternatives();
  settings.omit(current.omits);
  current.shown?.();
});
const selectFromAddress = () => select(Math.max(0, names.indexOf(location.hash.slice(1))));
addEventListener("hashchange", selectFromAddress);
addEventListener("keydown", (event) => {
  // In these, Esc closes something, and the answer goes on.
  if (event.key === "Escape" && !event.target.closest("dialog, .tokens, #settings")) current.runner.stop();
});

$("#loading").hidden = true;
for (const part of ["#app", "#tabs", "#settings-toggle"]) $(part).hidden = false;
selectFromAddress();
if (current === views.chat) current.composer.focus();
