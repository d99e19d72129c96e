// The dialog that shows an answer's request as curl, Python or cog predict.

import { copyButton } from "./clipboard.js";
import { $, element, tabs } from "./dom.js";
import { cog, curl, python } from "./snippets.js";

const LANGUAGES = [["curl", curl], ["Python", python], ["cog predict", cog]];

let request, select;
let chosen = 0;

export function setUpCopyDialog(model) {
  const server = {
    url: new URL("generate/", location.origin + location.pathname).href,
    needsKey: model.needs_key,
    maxNewTokens: model.fields.max_new_tokens.default,
  };
  $("#languages").append(...LANGUAGES.map(([name]) => element("button", { role: "tab" }, name)));
  select = tabs($("#languages"), (index) => {
    chosen = index;
    const [, write] = LANGUAGES[index];
    $("#snippet").textContent = write(request, server);
    const keyNote = server.needsKey ? "It reads the key from SPOUT_API_KEY." : "";
    $("#snippet-note").textContent = write === cog ? "Run it in your Cog project, whose defaults apply." : keyNote;
  });
  $("#copy-close").onclick = () => $("#copy-dialog").close();
  $("#copy-close").after(copyButton(() => `${$("#snippet").textContent}\n`, "primary"));
}

export function openCopyDialog(shown) {
  request = shown;
  select(chosen);
  $("#copy-dialog").showModal();
  $("#languages").children[chosen].focus();
}
