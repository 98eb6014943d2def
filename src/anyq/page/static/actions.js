// Cancel, hold and release.

import { post } from "./api.js";
import { h } from "./dom.js";
import { ask, named, tell } from "./parts.js";
import { explanation } from "./visit.js";
import { counted, tally } from "./words.js";

export const UNFINISHED = ["queued", "held", "running", "suspended"];
const DONE = { hold: "held", release: "released", cancel: "cancelled" };

// Of a job, or of its task with that index. `counts` says how many tasks are in each state.
export function actions(visit, job, counts = job.counts, task = null) {
  const target = task === null ? `job ${job.id}` : `task ${job.id}.${task}`;
  const unfinished = Object.fromEntries(UNFINISHED.map((state) => [state, counts[state]]));
  const isSure = async () => {
    const content = [h("p", null, named(job.name)), h("p", null, `This ends its tasks: ${tally(unfinished)}.`)];
    return (await ask(`Cancel ${target}?`, content, "Keep it", "Cancel it")) === "Cancel it";
  };
  const act = async (verb) => {
    if (verb === "cancel" && !(await isSure())) return;
    try {
      const receipt = await post(`jobs/${job.id}/actions/${verb}`, { task });
      tell(`${counted(receipt.tasks, "task")} of job ${job.id} ${DONE[verb]}.`);
    } catch (error) {
      tell(explanation(error));
    }
    visit.refresh();
  };
  const button = (label, key) =>
    h(
      "button",
      { "data-key": key, "aria-label": `${label} ${target}`, onclick: () => act(label.toLowerCase()) },
      label,
    );
  if (!tally(unfinished)) return null;
  return h(
    "span",
    { class: "buttons" },
    counts.queued && button("Hold", "toggle"), // One key, so that the focus passes from Hold to Release.
    counts.held && button("Release", counts.queued ? "release" : "toggle"),
    button("Cancel", "cancel"),
  );
}
