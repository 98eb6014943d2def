"""Jobs, tasks and attempts as users see them."""

import os
from typing import cast

from anyq.agent import recipe as recipes
from anyq.core import control, graph, ranges
from anyq.core.model import Attempt, Demand, Job, TaskState, host_name, public_name
from anyq.server import dag_views, explain
from anyq.server import job_answers as answers
from anyq.server.recipes import Cookbook
from anyq.server.shipments import Shipment
from anyq.server.site import Site
from anyq.spec import JobSpec, Request

_UNSTATED = {"cpus": 1, "memory_mib": None, "disk_mib": None, "gpus": 0, "nodes": 1, "time_s": None}


def summary(job: Job) -> answers.Summary:
    return {
        "id": job.id,
        "name": job.name,
        "owner": job.owner,
        "group": job.group or None,
        "state": job.state,
        "tasks": job.size,
        "counts": job.tally(),
        "priority": job.priority,
        "note": job.note or None,
        "with_file_notes": job.with_file_notes,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
    }


def request_view(request: Request) -> answers.Needs:
    return cast("answers.Needs", {**_UNSTATED, **request})


def understanding(job: Job, book: Cookbook, index: int | None, demand: Demand) -> answers.Understanding:
    position = book.span_of(index)[0]
    part = book.part_at(position)
    recipe, task = book.recipe(part), book.task(part, position, 0)
    command, values = recipes.command_of(recipe, task), recipes.fields(recipe, task, "POOL", "NODE", "SCRIPT")
    return {
        "format": book.spec["format"],
        "request": request_view(demand.request),
        "requirements": demand.requirements,
        "rank": demand.rank,
        "attributes": demand.attributes,
        "queue": demand.queue,
        "route": demand.route,
        "container": demand.container,
        "nice": job.nice,
        "throttle": job.throttle,
        "dag": dag_views.overview(book, job, index),
        "first_task": {
            "index": task.number,
            "argv": [argument.format_map(values) for argument in command["argv"]],
            "cwd": command["cwd"].format_map(values),
            "stdout": recipes.stream_path(command, "stdout", values),
            "stderr": recipes.stream_path(command, "stderr", values),
        },
    }


def discards_output(spec: JobSpec) -> bool:
    commands = (each for part in spec["parts"] for each in (part["command"], *part.get("variants", ())))
    return all(each.get("stdout", os.devnull) == each.get("stderr", os.devnull) == os.devnull for each in commands)


def attempt_view(site: Site, book: Cookbook, attempt: Attempt) -> answers.Attempt:
    pool, node = public_name(attempt.pool), attempt.node and host_name(attempt.node)
    recipe, task = book.for_attempt(attempt, site.engine.forwarded_to(attempt))
    command, values = recipes.command_of(recipe, task), recipes.fields(recipe, task, pool, node or "", "")
    has_started = attempt.started_at is not None
    courier = site.courier_for(attempt) if has_started and attempt.outcome is None else None
    if attempt.outcome is None:
        state = "suspended" if attempt.suspended_at else "running" if has_started else "assigned"
        state = state if control.is_in_contact(site.engine.state, attempt) else "out of contact"
    return {
        "task": task.number,
        "dag_node": book.node_name(attempt.position),
        "attempt": attempt.id,
        "state": attempt.outcome or state,
        "result": attempt.result,
        "pool": pool,
        "node": node,
        "nodes": [host_name(name) for name in (attempt.holding() if attempt.nodes else [node]) if name],
        "in_pilot": attempt.pool != pool,
        "abroad": list(Shipment(recipe, task, pool, node or "").streams) if courier else [],
        "native_id": attempt.native_id,
        "exit_code": attempt.exit_code,
        "signal": attempt.signal,
        "cpu_s": attempt.cpu_s,
        "peak_memory_mib": attempt.peak_mib,
        "reason": explain.ending(attempt) if attempt.outcome and attempt.result is not TaskState.DONE else None,
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "stdout": recipes.stream_path(command, "stdout", values) if has_started else None,
        "stderr": recipes.stream_path(command, "stderr", values) if has_started else None,
        "logs": book.logs,
        "logged": attempt.logged.split() if attempt.logged else [],
        "file_notes": attempt.file_notes.split("\n") if attempt.file_notes else [],
    }


def state_after(attempt: Attempt) -> TaskState:
    """That in which the attempt has put its task."""
    if attempt.suspended_at is not None:
        return TaskState.SUSPENDED
    return attempt.result or (TaskState.QUEUED if attempt.started_at is None else TaskState.RUNNING)


def task_state(job: Job, position: int, last: Attempt | None) -> TaskState:
    if verdict := graph.task_state(job, position):
        return verdict
    for state, positions in ((TaskState.HELD, job.held), (TaskState.CANCELLED, job.cancelled)):
        if ranges.contains(positions, position):
            return state
    shape = job.grown.get(position) or job.parts[job.part_at(position)][1]
    if last is None or ranges.contains(job.queued.get(shape, []), position):
        return TaskState.QUEUED
    return state_after(last)
