"""The standard attributes of job and node ads. docs/matching.md lists them."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

from anyq.adtext import quote
from anyq.core.model import Demand, host_name
from anyq.matching.clauses import reads
from anyq.matching.glue import _SOURCES, glue_ad
from anyq.nodes import Ad, NodeClass

CHECKER = "(check)"  # Owns the jobs of `anyq check`. To a node they are those of whoever ran it.
_CAPACITY_NAMES = {"cpus": ("Cpus", 1), "memory_mib": ("Memory", 1), "disk_mib": ("Disk", 1024), "gpus": ("GPUs", 1)}


def overlay(*ads: Ad) -> Ad:
    """Later ads win. Attribute names have no letter case."""
    return dict({name.lower(): (name, text) for ad in ads for name, text in ad.items()}.values())


def both(*expressions: str | None) -> str:
    stated = [each for each in expressions if each]
    return stated[0] if len(stated) == 1 else " && ".join(f"({each})" for each in stated) or "true"


def job_ad(demand: Demand) -> Ad:
    request = demand.request
    standard = {
        "Owner": quote(demand.runs_as),
        "MyType": '"Job"',
        "JobUniverse": "5",
        "RequestNodes": str(request.get("nodes", 1)),
        "AnyqGroup": quote(demand.group),
        "AnyqQueue": quote(demand.queue or next(iter(demand.queues), "")),
        "AnyqRoute": quote(demand.route or ""),
        "AnyqOrganisation": quote(demand.organisation),
        "AnyqMemberships": "{" + ", ".join(map(quote, demand.memberships)) + "}",
        "AnyqPreemptible": str(demand.preemptible).lower(),
        "NiceUser": str(demand.nice).lower(),
        "RequestWholeNode": str(request.get("whole_node", False)).lower(),
    }
    for resource, amount in ({"memory_mib": 0, "disk_mib": 0, "gpus": 0} | demand.total()).items():
        name, scale = _CAPACITY_NAMES.get(resource, (resource, 1))
        standard[f"Request{name}"] = str(amount * scale)
    defaults = {"MaxRuntime": str(request["time_s"])} if "time_s" in request else {}
    if demand.account or demand.group:
        defaults["AcctGroup"] = quote(demand.account or demand.group)
    if demand.container:
        standard["ContainerImage"] = quote(demand.container)
    gpu_type = request.get("gpu_type")
    standard["Requirements"] = both(
        demand.requirements, gpu_type and f"stringListIMember({quote(gpu_type)}, TARGET.GPUTypes)"
    )
    stated = {name: text for name, text in demand.attributes.items() if name.lower() != "containerimage"}
    return overlay(defaults, stated, standard, {"Rank": demand.rank} if demand.rank else {})


def class_ad(kind: NodeClass, pool: str, pool_kind: str, site: Ad, requirements: str | None) -> Ad:
    """What a class's nodes share: the pool's own attributes, anyq's standard ones, and the site's."""
    standard = {"AnyqPool": quote(pool), "AnyqPoolKind": quote(pool_kind), "AnyqClass": quote(kind.name)}
    for resource, amount in ({"gpus": 0} | kind.capacity).items():
        name, scale = _CAPACITY_NAMES.get(resource, (resource, 1))
        standard[name] = str(amount * scale)
    totals = {f"Total{name}": text for name, text in standard.items() if not name.startswith("Anyq")}
    native = next((text for name, text in kind.ad.items() if name.lower() == "requirements"), None)
    defaults = {"MyType": '"Machine"', "HasFileTransfer": "true", **totals}
    ad = overlay(defaults, kind.ad, standard, site, {"Requirements": both(native, requirements)})
    return overlay(glue_ad(kind, pool, pool_kind, ad), ad)


def likeness(kind: NodeClass, site: Ad) -> object:
    """Classes of one pool for which this is equal have ads that differ only by what is `varying`."""
    names, shaping = _shaping_names(tuple(kind.ad), (*kind.capacity, *site))
    texts = [kind.ad[name] for name in shaping]
    return (names, *texts, *kind.capacity.items(), kind.queue, kind.max_time_s, len(kind.nodes))


@lru_cache(maxsize=1000)
def _shaping_names(names: tuple[str, ...], overriding: tuple[str, ...]) -> tuple[str, list[str]]:
    """All the names as one string, which is quick to compare, and those that `class_ad` does not simply pass on."""
    special = {"requirements", *chain(*_SOURCES.values()), *(name.lower() for name in overriding)}
    special |= {name.lower() for name, _ in _CAPACITY_NAMES.values()}
    spellings = Counter(name.lower() for name in names)
    special |= {name for name, count in spellings.items() if count > 1 or name.startswith("anyq")}
    return " ".join(names), [name for name in names if name.lower() in special]


def varying(kinds: list[NodeClass], site: Ad) -> dict[str, Sequence[str]]:
    """Each class's text, for the attributes in which like classes differ."""
    columns = zip(kinds[0].ad, zip(*[kind.ad.values() for kind in kinds], strict=True), strict=True)
    found: dict[str, Sequence[str]] = {name: texts for name, texts in columns if texts.count(texts[0]) < len(texts)}
    if len(kinds) > 1 and all(name.lower() != "anyqclass" for name in site):
        found["AnyqClass"] = [quote(kind.name) for kind in kinds]
    return found


def node_names(kind: NodeClass, nodes: list[str], site: Ad) -> dict[str, Sequence[str]]:
    """What nodes are called in their ads, where nothing else says."""
    stated = {name.lower() for name in (*kind.ad, *site)}
    unstated = [each for each in ("Name", "Machine") if each.lower() not in stated]
    return dict.fromkeys(unstated, [quote(host_name(each)) for each in nodes] if unstated else [])


def own_ad(kind: NodeClass, name: str, site: Ad, requirements: str | None) -> Ad:
    overridden = {each.lower() for each in site}
    return {
        each: both(text, requirements) if each.lower() == "requirements" else text
        for each, text in kind.nodes[name].items()
        if each.lower() not in overridden
    }


def node_differences(kind: NodeClass, name: str, site: Ad, requirements: str | None) -> Ad:
    called = {each: texts[0] for each, texts in node_names(kind, [name], site).items()}
    return overlay(called, own_ad(kind, name, site, requirements))


def node_ad(kind: NodeClass, name: str, pool: str, pool_kind: str, site: Ad, requirements: str | None) -> Ad:
    return overlay(
        class_ad(kind, pool, pool_kind, site, requirements), node_differences(kind, name, site, requirements)
    )


def is_native(demand: Demand, site: Ad) -> bool:
    """Whether a pool that speaks ClassAds would understand the job's expressions as anyq does."""
    ours = {
        "anyqpool",
        "anyqpoolkind",
        "anyqclass",
        "anyqgroup",
        "anyqqueue",
        "anyqpreemptible",
        "anyqroute",
        "anyqorganisation",
        "anyqmemberships",
        "containerimage",
        "containerruntimes",
        *(name.lower() for name in site),
    }
    found = [reads(text) for text in (demand.requirements or "", demand.rank or "", *demand.attributes.values())]
    is_glue = any(name.startswith("glue") for each in found for name in each.names)
    return not (is_glue or any(each.anything or each.names & ours for each in found))
