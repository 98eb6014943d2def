// What several views are made of.

import { h, isPresent } from "./dom.js";
import { moment, number, relative } from "./words.js";

const NEWS_MS = 6000;
const TONES = {
  good: ["up", "done", "working", "allocated"],
  busy: ["running", "starting", "connecting", "planned"],
  warning: ["held", "suspended", "paused", "draining", "leaving", "ending", "saving", "borrowed", "evicted", "lost"],
  bad: ["down", "failed", "out of contact", "timed out", "out of memory", "broken"],
};

export const tone = (state) => Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "plain";

export const badge = (state) => h("span", { class: `badge ${tone(state)}` }, state);

// Whatever direction a user's text has, it does not reorder what is around it.
export const named = (text) => h("bdi", null, text);

export const faint = (...content) => h("span", { class: "faint" }, content);

export const empty = (...content) => h("p", { class: "empty" }, content);

export const warning = (...content) => h("p", { class: "notice" }, content);

export const link = (path, ...content) => h("a", { href: `#${path}` }, content);

export const poolLink = (name) => link(`/pools/${encodeURIComponent(name)}`, name);

export const heading = (title, ...tools) => h("div", { class: "heading" }, h("h1", null, title), tools);

export const section = (title, ...content) => h("section", { "data-key": title }, h("h2", null, title), content);

export function when(at) {
  return at ? h("time", { datetime: new Date(at * 1000).toISOString(), title: relative(at) }, moment(at)) : null;
}

// The server's sentences put commands between backquotes.
export function prose(text) {
  return text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", null, piece) : piece));
}

export function tiles(figures) {
  const tile = ([label, value, more]) =>
    h("div", null, h("dt", null, label), h("dd", null, value, more && h("small", null, ` ${more}`)));
  return h("dl", { class: "tiles" }, figures.filter(Boolean).map(tile));
}

export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return h(
    "dl",
    { class: "facts" },
    known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]),
  );
}

// `pieces` are pairs of a tone and an amount.
export function bar(pieces, whole, mark) {
  let x = 0;
  const share = (amount) => (100 * amount) / (whole || 1);
  const rects = pieces.map(([kind, amount]) => {
    const rect = h("rect", { class: kind, x: `${x}%`, width: `${share(amount)}%`, height: "100%" });
    x += share(amount);
    return rect;
  });
  const line = mark ? h("rect", { class: "mark", x: `${Math.min(99, share(mark))}%`, width: 2, height: "100%" }) : null;
  return h("svg", { class: "bar", "aria-hidden": "true" }, rects, line);
}

export function meter(used, whole) {
  return h("span", { class: "meter" }, bar([["busy", used]], whole), `${number(used)} of ${number(whole)}`);
}

// A column is a head, a function from a row to its cell, and classes: "figure", "prose", or "minor" to leave it out on
// a narrow screen. One that is empty in every row is left out too.
export function table(label, rows, key, columns, otherwise) {
  if (!rows.length) return empty(otherwise);
  const filled = columns
    .filter(Boolean)
    .map(([head, cell, kind]) => ({ head, kind, cells: rows.map(cell) }))
    .filter(({ cells }) => cells.some((each) => isPresent(each) && each !== ""));
  const heads = filled.map(({ head, kind }) => h("th", { scope: "col", class: kind }, head));
  const line = (row, index) =>
    h(
      "tr",
      { "data-key": key(row) },
      filled.map(({ head, kind, cells }) => h("td", { class: kind, "data-key": head }, cells[index])),
    );
  const content = h(
    "table",
    { "aria-label": label },
    h("thead", null, h("tr", null, heads)),
    h("tbody", null, rows.map(line)),
  );
  return h("div", { class: "sheet", "data-key": label }, content);
}

export function pager(visit, listing, page) {
  const trail = (visit.trails[listing] ??= []);
  if (!trail.length && !page.next) return null;
  const length = trail.length;
  const button = (label, isPossible, step) => {
    const onclick = () => {
      if (isPossible && trail.length === length) step();
      visit.refresh();
    };
    return h("button", { "aria-disabled": String(!isPossible), onclick }, label);
  };
  return h(
    "nav",
    { class: "pager", "aria-label": `Pages of ${listing}` },
    button("Previous", length > 0, () => trail.pop()),
    faint(`Page ${length + 1}`),
    button("Next", Boolean(page.next), () => trail.push(page.next)),
  );
}

// Radio buttons, by value.
export function choice(label, options, chosen, onChoice) {
  const option = ([value, text]) => {
    const input = { type: "radio", name: label, checked: value === chosen, onchange: () => onChoice(value) };
    return h("label", null, h("input", input), text);
  };
  return h("div", { class: "choice", role: "radiogroup", "aria-label": label }, Object.entries(options).map(option));
}

// Resolves to the label of the button that was pressed. The first has the focus, and Escape gives "".
export function ask(title, content, ...labels) {
  const button = (label, index) =>
    h("button", { class: index > 0 && "danger", onclick: () => dialog.close(label) }, label);
  const buttons = h("div", { class: "buttons" }, labels.map(button));
  const dialog = h("dialog", { "aria-label": title }, h("h2", null, title), content, buttons);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue);
    }),
  );
}

let newsTimer;

export function tell(text) {
  const news = document.getElementById("news");
  news.textContent = text;
  clearTimeout(newsTimer);
  newsTimer = setTimeout(() => news.replaceChildren(), NEWS_MS);
}
