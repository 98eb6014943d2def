// The list of jobs.

import { UNFINISHED, actions } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { badge, bar, choice, heading, link, named, pager, prose, table, tone, when } from "./parts.js";
import { runTime, tally } from "./words.js";

export const PAGE_ROWS = 50;
export const STATES = {
  "": "All",
  unfinished: "Unfinished",
  running: "Running",
  queued: "Queued",
  held: "Held",
  done: "Done",
  failed: "Failed",
  cancelled: "Cancelled",
};
const TYPING_MS = 150;
const BAR_ORDER = ["done", "failed", "cancelled", "running", "suspended", "held"];

export const statesOf = (visit) => (visit.query.state === "unfinished" ? UNFINISHED : visit.query.state);

export const stateChoice = (visit) =>
  choice("State", STATES, visit.query.state ?? "", (state) => visit.filter({ state }));

export function progress(job) {
  const pieces = BAR_ORDER.map((state) => [tone(state), job.counts[state] ?? 0]);
  return h("span", { class: "meter" }, bar(pieces, job.tasks), tally(job.counts));
}

export function jobs(visit) {
  const draw = async () => {
    const { search, whose, state } = visit.query;
    const query = { search: search?.trim(), states: statesOf(visit), of_others: whose === "all" };
    const page = await get("jobs", { ...query, limit: PAGE_ROWS, cursor: visit.cursor("jobs") });
    const columns = [
      ["Id", (job) => job.id, "figure"],
      ["Name", (job) => link(`/jobs/${job.id}`, named(job.name || "(no name)")), "name"],
      query.of_others && ["Owner", (job) => named(job.owner), "minor"],
      ["Group", (job) => job.group, "minor"],
      ["State", (job) => badge(job.state)],
      ["Tasks", (job) => job.tasks > 1 && progress(job), "minor"],
      ["Submitted", (job) => when(job.submitted_at), "figure minor"],
      ["Time", runTime, "figure minor"],
      ["Actions", (job) => actions(visit, job), "figure minor"],
    ];
    const otherwise = search || state ? "No job matches." : prose("No jobs yet. Try `anyq submit -- hostname`.");
    return [table("Jobs", page.items, (job) => job.id, columns, otherwise), pager(visit, "jobs", page)];
  };
  const owners = { "": "Mine", all: "All that I oversee" };
  const whose =
    visit.server.shared && choice("Whose", owners, visit.query.whose ?? "", (each) => visit.filter({ whose: each }));
  return [
    heading("Jobs", whose),
    h("div", { class: "filters" }, searchBox(visit), stateChoice(visit)),
    visit.live(draw),
  ];
}

function searchBox(visit) {
  let timer;
  return h("input", {
    type: "search",
    value: visit.query.search,
    maxlength: 200,
    placeholder: "Name, id, owner or group",
    "aria-label": "Search jobs",
    oninput: ({ target }) => {
      clearTimeout(timer);
      timer = setTimeout(() => target.isConnected && visit.filter({ search: target.value }), TYPING_MS);
    },
  });
}
