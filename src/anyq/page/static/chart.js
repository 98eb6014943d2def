// Cores over time.

import { get } from "./api.js";
import { h } from "./dom.js";
import { choice } from "./parts.js";
import { moment, roughly, sum } from "./words.js";

const PERIODS = { "1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days" };
const HEIGHT = 100;
const MIN_STEPS = 20;

// What a chart stacks and the line that it draws, as functions of one step's measures.
export const USE = {
  areas: [
    { label: "anyq", tone: "busy", of: (point) => point.ours },
    { label: "others", tone: "plain", of: (point) => point.others },
  ],
  line: { label: "capacity", of: (point) => point.limit },
};
export const SHARE = {
  areas: [
    { label: "allocated", tone: "busy", of: (point) => Math.min(point.ours, point.limit) },
    { label: "borrowed", tone: "warning", of: (point) => Math.max(0, point.ours - point.limit) },
  ],
  line: { label: "allocation", of: (point) => point.limit },
};
export const IDLED = { areas: [{ label: "kept idle", tone: "warning", of: (point) => point.idled }] };

function period() {
  const chosen = localStorage.getItem("period");
  return chosen in PERIODS ? chosen : "1h";
}

export function periodChoice(visit) {
  return choice("Period", PERIODS, period(), (chosen) => {
    localStorage.setItem("period", chosen);
    visit.refresh();
  });
}

// A function from a name to its series. The time before the first sample is left out.
export async function load(topic) {
  const { series, measures, begins_at, step_s } = await get("page/load", { period: period(), topic });
  const point = (figures) => figures && Object.fromEntries(measures.map((name, index) => [name, figures[index] ?? 0]));
  const found = new Map(Object.entries(series));
  const starts = [...found.values()].map((each) => Math.min(each.findIndex(Boolean), each.length - MIN_STEPS));
  const skipped = found.size ? Math.min(...starts) : 0;
  const times = { begins_at: begins_at + skipped * step_s, step_s };
  return (name) => ({ points: (found.get(name) ?? []).slice(skipped).map(point), ...times });
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  return [1, 1.2, 1.5, 2, 3, 4, 5, 6, 8, 10]
    .map((each) => each * unit)
    .find((each) => each >= value && Number.isInteger(each));
}

function plot({ points }, { areas, line }) {
  const stacked = (point, count) => sum(areas.slice(0, count), (area) => area.of(point));
  const heights = points.filter(Boolean).map((point) => Math.max(stacked(point, areas.length), line?.of(point) ?? 0));
  const top = roundUp(Math.max(0, ...heights));
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const outline = (count) => points.map((point) => `V${y(point ? stacked(point, count) : 0)}h1`).join("");
  const paths = areas.map((area, index) =>
    h("path", { class: area.tone, d: `M0 ${HEIGHT}${outline(index + 1)}V${HEIGHT}z` }),
  );
  const stroke = (point, x) =>
    point && line?.of(point) ? `${points[x - 1] ? "L" : "M"}${x} ${y(line.of(point))}h1` : "";
  const limit = h("path", { class: "limit", d: points.map(stroke).join("").replace(/^L/, "M") });
  const box = { viewBox: `0 0 ${points.length || 1} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return { top, svg: h("svg", box, paths.reverse(), limit) };
}

export const sparkline = (series, kind) => h("span", { class: "sparkline" }, plot(series, kind).svg);

export function chart(series, kind) {
  const { points, begins_at, step_s } = series;
  const { top, svg } = plot(series, kind);
  const known = points.filter(Boolean);
  const mean = (part) => sum(known, part.of) / (known.length || 1);
  const parts = [...kind.areas, kind.line].filter((part, index) => part && (!index || mean(part)));
  const readout = (event) => event.currentTarget.parentNode.querySelector(".readout");
  svg.onpointermove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const x = Math.floor(((event.clientX - box.left) / box.width) * points.length);
    const figures = points[x] ? parts.map((part) => `${part.label} ${roughly(part.of(points[x]))}`) : ["no sample"];
    readout(event).textContent = `${moment(begins_at + x * step_s)}: ${figures.join(", ")}`;
  };
  svg.onpointerleave = (event) => readout(event).replaceChildren();
  const key = (part) =>
    h("span", null, h("i", { class: part.tone ?? "limit" }), `${part.label} ${roughly(mean(part))}`);
  return h(
    "figure",
    { class: "chart" },
    h("div", { class: "scale", "aria-hidden": "true" }, h("span", null, roughly(top)), h("span", null, "0")),
    svg,
    h("div", { class: "readout", "data-key": "readout", "data-own": true }),
    h("div", { class: "times" }, h("span", null, moment(begins_at)), h("span", null, "now")),
    h("figcaption", null, h("span", null, "Mean cores:"), parts.map(key)),
  );
}
