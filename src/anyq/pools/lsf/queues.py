"""Queues, as `bqueues -l` describes them."""

import re
from collections.abc import Iterator, Mapping

from anyq.pools.queued.hosts import Host, Queue


def parse_queues(listing: str, group_listing: str, hosts: Mapping[str, Host]) -> Iterator[tuple[Queue, bool]]:
    """Those that take batch jobs, and whether each allows exclusive ones. `group_listing` is `bmgroup -r -w`'s."""
    groups = {words[0]: words[1:] for words in map(str.split, group_listing.splitlines()) if words}
    _, *parts = re.split(r"(?m)^QUEUE: (\S+)", listing)
    if not parts:
        raise ValueError(f"no queues: {listing[:100]}")
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        policies = _listed(text, "SCHEDULING POLICIES")
        if re.search(r"\bOpen:", text) and "ONLY_INTERACTIVE" not in policies:
            members = _members(_listed(text, "HOSTS") or ["all"], groups, hosts)
            queue = Queue(
                name=name,
                hosts=[host for host in hosts.values() if host.name in members],
                is_default=re.search(r"This is (the|one of the) default queue", text) is not None,
                max_time_s=_run_limit_s(text),
            )
            yield queue, any(policy.startswith("EXCLUSIVE") for policy in policies)


def _listed(text: str, key: str) -> list[str]:
    found = re.search(rf"(?m)^{key}:(.*)", text)
    return found[1].split() if found else []


def _members(words: list[str], groups: Mapping[str, list[str]], hosts: Mapping[str, Host]) -> set[str]:
    """A slash marks a group, `+2` a preference and `~` an exception."""
    members: set[str] = set()
    excepted: set[str] = set()
    for word in words:
        name = word.lstrip("~").partition("+")[0]
        if name in ("all", "others"):
            named = set(hosts)
        elif name.endswith("/"):
            named = _members([each for each in groups.get(name[:-1], []) if not each.endswith("/")], groups, hosts)
        else:
            named = {name}
        (excepted if word.startswith("~") else members).update(named)
    return members - excepted


def _run_limit_s(text: str) -> int | None:
    """Limits' names are on one line and their values on the next. Defaults come before maxima."""
    maxima = re.sub(r"(?s)DEFAULT LIMITS:.*?(MAXIMUM LIMITS:|$)", "", text)
    found = re.search(r"(?m)^ *((?:\w+LIMIT +)*)RUNLIMIT.*\n(.*)", maxima)
    minutes = re.findall(r"([\d.]+) min", found[2]) if found else []
    return int(float(minutes[found[1].count("CPULIMIT")]) * 60) if found and minutes else None
