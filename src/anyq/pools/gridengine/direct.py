"""The running jobs of all users, as qstat lists them."""

import html
import re
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from anyq.nodes import Amounts
from anyq.pools.adapter import DirectJob
from anyq.pools.direct import direct_job
from anyq.pools.gridengine.instances import Complexes, document
from anyq.pools.gridengine.script import Site
from anyq.pools.text import is_tag

_TRANSFERRING_OR_RUNNING = 0x40 | 0x80  # Bits of JAT_status.


class RunningTask(Struct, frozen=True, kw_only=True):
    id: str
    user: str
    project: str
    account: str = ""
    awaited: list[str]  # The names given to -hold_jid.
    slots: int
    requests: dict[str, str]


def listed_tasks(listing: str) -> Iterator[RunningTask]:
    """Read `qstat -xml -ext -r`, which has projects but not account strings."""
    for element in document(listing).iter("job_list"):
        yield RunningTask(
            id=element.findtext("JB_job_number", ""),
            user=element.findtext("JB_owner", ""),
            project=element.findtext("JB_project", ""),
            awaited=[each.text or "" for each in element.iter("predecessor_jobs_req")],
            slots=int(element.findtext("slots", "")),
            requests={each.attrib["name"]: each.text or "" for each in element.iter("hard_request")},
        )


def detailed_tasks(details: str) -> Iterator[RunningTask]:
    """Read `qstat -xml -j`. It has every job's environment, control characters and all, so no XML parser takes it."""
    if not re.search(r"</(detailed_job_info|unknown_jobs)>\s*\Z", details):
        raise ValueError(f"not a whole listing: {details[-100:]}")
    for job in details.split("<JB_job_number>")[1:]:
        hard = "".join(re.findall(r"(?s)<JB_hard_resource_list>.*?</JB_hard_resource_list>", job))
        slots = re.search(r"(?s)<JB_pe_range>.*?<RN_min>(\d+)", job)  # What was granted is not shown.
        task = RunningTask(
            id=job.partition("<")[0],
            user=_texts("JB_owner", job)[0],
            project="".join(_texts("JB_project", job)),
            account="".join(_texts("JB_account", job)),
            awaited=_texts("JRE_job_name", job),
            slots=int(slots[1]) if slots else 1,
            requests=dict(zip(_texts("CE_name", hard), _texts("CE_stringval", hard), strict=False)),
        )
        yield from (task for status in _texts("JAT_status", job) if int(status) & _TRANSFERRING_OR_RUNNING)


def charged_jobs(
    tasks: Iterable[RunningTask], accounts: Collection[str], site: Site, prefix: str, known: Collection[str]
) -> list[DirectJob]:
    """An account is a project if there is one of that name, as when anyq submits. A job is charged to one only."""
    projects, strings = site.projects.intersection(accounts), set(accounts) - site.projects
    jobs = []
    for task in tasks:
        is_charged = task.project in projects or task.account in strings
        if is_charged and task.id not in known and not any(is_tag(name, prefix) for name in task.awaited):
            held = _consumed(task, site.complexes)
            account = task.project if task.project in projects else task.account
            jobs.append(direct_job(account, task.user, task.slots, held.get("memory_mib", 0), held.get("gpus", 0)))
    return jobs


def _consumed(task: RunningTask, complexes: Complexes) -> Amounts:
    amounts: Amounts = {}
    for name, text in task.requests.items():
        if (consumable := complexes.get(name)) and (key := consumable.amount_name):
            times = task.slots if consumable.consumable == "YES" else 1
            amounts[key] = max(amounts.get(key, 0), consumable.amount(text, times) or 0)
    return amounts


def _texts(tag: str, text: str) -> list[str]:
    return [html.unescape(found) for found in re.findall(rf"<{tag}>([^<]*)</{tag}>", text)]
