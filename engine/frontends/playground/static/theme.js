// The button that chooses light or dark, in place of the system's choice.

import { $ } from "./dom.js";
import { load, save } from "./storage.js";

const THEMES = ["auto", "light", "dark"];

export function setUpTheme() {
  let theme = load("theme", "auto");
  function apply() {
    document.documentElement.dataset.theme = theme;
    $("#theme").textContent = `Theme: ${theme}`;
  }
  $("#theme").onclick = () => {
    theme = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
    save("theme", theme);
    apply();
  };
  apply();
}
