"""`anyq check`."""

import base64
import contextlib
import os
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anyq import config
from anyq.cli import options, text
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.formats import command_job

_EMPTY = {"agents": "no agent is connected", "anyq": "the peer has no node for it at present"}


def check_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=options.seconds, default=120, metavar="SECONDS", help="for the jobs (default 120)"
    )
    options.add_json(parser)


def check(arguments: Namespace) -> int:
    client = Client()
    if not client.is_named:
        config.read(client.paths.config)
    pools, server = client.call("POST", "/server/reload"), client.call("GET", "/server")
    path = server["config"] or client.paths.config
    deadline = time.monotonic() + arguments.timeout
    with (
        tempfile.NamedTemporaryFile(prefix=".anyq-check-", dir=Path.home() if server["shared"] else client.paths.state)
        if server["may_own_jobs"]
        else contextlib.nullcontext() as file
    ):
        tried = [pool["name"] for pool in pools if pool["state"] == "up" and not _why_not_tried(pool)]
        probes = {name: _probe(client, name, file.name) for name in tried if file}
        results = [_verdict(client, pool, probes.get(pool["name"]), deadline) for pool in pools]
    broken = client.call("GET", "/guarantees")
    is_good = all(result["ok"] for result in results) and not broken
    if arguments.json:
        text.print_json({"config": path, "ok": is_good, "pools": results, "broken_guarantees": broken})
    else:
        verdict = f"promises what it cannot keep: {'; '.join(broken)}" if broken else "is valid"
        print(f"{path} {verdict}" if server["config"] else "there is no configuration file")
        text.print_table(
            ("POOL", "RESULT", "DETAIL"),
            [(each["name"], "ok" if each["ok"] else "FAILED", each["detail"]) for each in results],
        )
    return 0 if is_good else 1


def _why_not_tried(pool: Json) -> str | None:
    if "cloud" in pool and not pool["cloud"]["takes_jobs"]:
        return "it has no image for jobs"
    return "a job is not tried, since a VM there may cost money" if pool.get("cloud", {}).get("needs_opt_in") else None


def _probe(client: Client, pool: str, file: str) -> Json:
    wishes = {"name": "anyq-check", "pools": [pool], "key": os.urandom(12).hex()}
    wishes |= {"inputs": [file]}  # Staged, so that any pool can take it.
    spec, _ = command_job(["/bin/sh", "-c", 'echo "$ANYQ_POOL"'], wishes, os.path.dirname(file), os.environ)  # type: ignore[arg-type]
    receipt: Json = client.call("POST", "/checks", spec)
    return receipt


def _verdict(client: Client, pool: Json, receipt: Json | None, deadline: float) -> Json:
    result = {"name": pool["name"], "ok": False, "detail": pool["reason"]}
    if receipt is None:
        reason = _why_not_tried(pool) or "an administrator with an ordinary account can try a job in it"
        untried = {"ok": True, "detail": f"it answers; {reason}"}
        return result | untried if pool["state"] == "up" else result
    job = receipt["id"]
    if len(pool["drained"]) == pool["nodes"] and (pool["nodes"] or pool["kind"] in _EMPTY):
        client.act("cancel", job)
        cause = "all its nodes are drained" if pool["nodes"] else _EMPTY[pool["kind"]]
        return result | {"ok": True, "detail": f"not tried, since {cause}"}
    status = client.status(job)
    while receipt["can_run"] and status["state"] not in (*FINAL_STATES, "held") and time.monotonic() < deadline:
        status = client.status(job, wait_s=0.5)
    if status["state"] == "done":
        attempt = status["attempt"]
        printed = client.call("GET", f"/jobs/{job}/output", attempt=attempt["attempt"], task=0, stream="stdout")
        if base64.b64decode(printed) == f"{pool['name']}\n".encode():
            took = f"ran on {attempt['node']} after {max(0, attempt['started_at'] - status['submitted_at']):.1f} s"
            return result | {"ok": True, "detail": took}
        return result | {"detail": f"it ran, but its output did not reach {attempt['stdout']}"}
    why = client.call("GET", f"/jobs/{job}/why")
    client.act("cancel", job)
    ours = [each["reason"] for each in why["pools"] if each["name"] == pool["name"]]
    if not receipt["can_run"]:
        return result | {"detail": f"it does not take a job of one core: {ours[0]}"}
    return result | {"detail": " ".join([*why["reasons"], *(f"It has not started: {each}." for each in ours)])}
