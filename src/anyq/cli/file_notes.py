"""Says where outputs were put that would have replaced other files."""

from anyq.cli import text
from anyq.cli.text import Json
from anyq.client.api import Client

SHOWN_ATTEMPTS = 10


def lines(client: Client, summary: Json, task: int | None, everything: bool = False) -> list[str]:
    """`summary` is the job's, as in a status."""
    if not summary.get("with_file_notes"):
        return []
    job = summary["id"]
    path = f"/jobs/{job}/attempts"
    has_more = False
    if everything:
        attempts = list(client.pages(path, task=task, with_file_notes=True))
    else:
        page = client.call("GET", path, task=task, with_file_notes=True, limit=SHOWN_ATTEMPTS)
        attempts = page["items"]
        has_more = page["next"] is not None
    found = [f"{job}.{attempt['task']}: {text.clean(note)}" for attempt in attempts for note in attempt["file_notes"]]
    if has_more:
        found.append(f"there are more such files; `anyq show --all {job}` lists them")
    return found
