"""A stored job with the changes that `anyq edit` asks for."""

import copy

from anyq.errors import InputError
from anyq.formats.overrides import override_needs
from anyq.formats.sizes import resize_variables
from anyq.formats.templates import literal
from anyq.spec import JobSpec, Overrides, Part

_JOB_WIDE = {"name", "priority", "nice", "retries", "throttle", "pools", "queues", "account", "growth", "lease"}
_JOB_WIDE |= {"group", "preemptible", "container"}
_PER_PART = {"request", "requirements", "rank", "attributes"}


def apply_edit(spec: JobSpec, changes: Overrides) -> JobSpec:
    if fixed := sorted(changes.keys() - _JOB_WIDE - _PER_PART):
        raise InputError(f"a job's {fixed[0]} cannot be edited")
    edited = spec.copy()
    edited["parts"] = [_copied(part) for part in spec["parts"]]
    edited.update({name: value for name, value in changes.items() if name in _JOB_WIDE})  # type: ignore[typeddict-item]
    if edited.get("throttle") == 0:
        del edited["throttle"]
    if edited.get("lease") == 0:
        del edited["lease"]
    if edited.get("container") == "":
        del edited["container"]
    for part in (each for each in edited["parts"] if not each.get("is_script")):
        if "container" in changes:
            part.get("own", {}).pop("container", None)
        if "requirements" in changes:  # At submission it is added to the file's, but an edit must be able to undo.
            part.pop("requirements", None)
        override_needs(part, changes)
        if "name" in changes and "SLURM_JOB_NAME" in part["command"].get("env", {}):
            part["command"]["env"]["SLURM_JOB_NAME"] = literal(changes["name"])
        if "request" in changes:
            request = part["request"]
            cpus, nodes = request.get("cpus", 1), request.get("nodes", 1)
            request["cpus"] = max(cpus, nodes)
            if "ranks" in request and (request["cpus"] % request["ranks"] or request["ranks"] < nodes):
                request["ranks"] = request["cpus"]
            if request.get("ranks", 1) > request.get("ranks_per_node", request["cpus"]) * nodes:
                del request["ranks_per_node"]
            resize_variables(part["command"], request)
    return edited


def _copied(part: Part) -> Part:
    """Its variants are never edited, and may be many."""
    variants = part.get("variants")
    return copy.deepcopy(part, {id(variants): variants})
