// Shortcuts. Everything can be done with Tab, the arrows and Enter as well.

import { ask, facts } from "./parts.js";

export function showKeys() {
  const keys = {
    "1 to 6": "the views",
    "/": "search the jobs",
    "j, k": "the next or previous row",
    Enter: "open it",
    Escape: "leave the search, or close a dialog",
    "?": "this list",
  };
  ask("Keys", facts(keys), "Close");
}

function step(direction) {
  const rows = [...document.querySelectorAll("main :is(tbody tr, article)")].filter((row) =>
    row.querySelector("a, summary"),
  );
  const index = rows.findIndex((row) => row.contains(document.activeElement));
  rows[index < 0 ? 0 : index + direction]?.querySelector("a, summary").focus();
}

function search() {
  const focus = () => document.querySelector("input[type=search]")?.focus();
  if (document.querySelector("input[type=search]")) return focus();
  addEventListener("hashchange", focus, { once: true });
  location.hash = "/jobs";
}

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (event.target.matches("input:not([type=radio])")) {
    if (event.key !== "Escape") return;
    event.preventDefault();
    return document.querySelector("main").focus();
  }
  const view = /^[1-9]$/.test(event.key) && document.querySelectorAll("header nav a")[event.key - 1];
  const action = view
    ? () => view.click()
    : { "/": search, "?": showKeys, j: () => step(1), k: () => step(-1) }[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
}
