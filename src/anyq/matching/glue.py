"""The GLUE 1.3 names under which JDL files look at a node. Times are in minutes, and sizes in MiB."""

from anyq.adtext import quote
from anyq.nodes import Ad, NodeClass

_NO_LIMIT = 999_999_999  # As sites publish it.
_SYSTEMS = {"gridengine": "sge", "htcondor": "condor", "local": "fork"}
# By GLUE name, the attributes that give its value: the first that the class has.
_SOURCES = {
    "GlueHostMainMemoryRAMSize": ("memory",),
    "GlueHostMainMemoryVirtualSize": ("memory",),
    "GlueHostArchitectureSMPSize": ("cpus",),
    "GlueHostArchitecturePlatformType": ("arch",),
    "GlueHostOperatingSystemName": ("opsysname",),
    "GlueHostOperatingSystemRelease": ("opsysmajorver",),
    "GlueCEInfoHostName": ("anyqpool",),
    "GlueSiteName": ("site", "anyqpool"),
}


def glue_ad(kind: NodeClass, pool: str, pool_kind: str, ad: Ad) -> Ad:
    """`ad` has the class's other attributes. Like them, these describe its nodes as they are when empty."""
    known = {name.lower(): text for name, text in ad.items()}
    minutes = str(_NO_LIMIT if kind.max_time_s is None else kind.max_time_s // 60)
    cpus = str(kind.capacity.get("cpus", 0) * max(1, len(kind.nodes)))
    return {
        **{name: known[each] for name, sources in _SOURCES.items() for each in reversed(sources) if each in known},
        **dict.fromkeys(("GlueCEPolicyMaxCPUTime", "GlueCEPolicyMaxWallClockTime"), minutes),
        **dict.fromkeys(("GlueCEInfoTotalCPUs", "GlueCEStateFreeCPUs", "GlueCEStateFreeJobSlots"), cpus),
        **dict.fromkeys(("GlueCEStateWaitingJobs", "GlueCEStateRunningJobs", "GlueCEStateEstimatedResponseTime"), "0"),
        **dict.fromkeys(("GlueCEStateTotalJobs", "GlueCEStateWorstResponseTime"), "0"),
        "GlueHostNetworkAdapterOutboundIP": "true",  # Generators ask for it in every job.
        "GlueCEStateStatus": '"Production"',
        "GlueCEInfoLRMSType": quote(_SYSTEMS.get(pool_kind, pool_kind)),
        "GlueCEName": quote(kind.queue or pool),
        "GlueCEUniqueID": quote(f"{pool}/{kind.queue}" if kind.queue else pool),
        "GlueHostApplicationSoftwareRunTimeEnvironment": 'split(MY.Features ?: "", ",")',
    }
