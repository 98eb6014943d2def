"""The GLUE 1.3 names under which JDL files look at a node. Times are in minutes, and sizes in MiB."""

from anyq.adtext import quote
from anyq.nodes import Ad, NodeClass

_NO_LIMIT = 999_999_999  # As sites publish it.
_SYSTEMS = {"gridengine": "sge", "htcondor": "condor", "local": "fork"}
# Expressions, so that they follow a site's own attributes, and are one text for all classes.
_DERIVED = {
    "GlueHostMainMemoryRAMSize": "MY.Memory",
    "GlueHostMainMemoryVirtualSize": "MY.Memory",
    "GlueHostArchitectureSMPSize": "MY.Cpus",
    "GlueHostArchitecturePlatformType": "MY.Arch",
    "GlueHostOperatingSystemName": "MY.OpSysName",
    "GlueHostOperatingSystemRelease": "MY.OpSysMajorVer",
    "GlueHostApplicationSoftwareRunTimeEnvironment": 'split(MY.Features ?: "", ",")',
    "GlueCEInfoHostName": "MY.AnyqPool",
    "GlueSiteName": "MY.Site ?: MY.AnyqPool",
    # An ad describes its nodes as they are when empty.
    "GlueCEStateStatus": '"Production"',
    "GlueCEStateFreeCPUs": "MY.GlueCEInfoTotalCPUs",
    "GlueCEStateFreeJobSlots": "MY.GlueCEInfoTotalCPUs",
    **dict.fromkeys(("GlueCEStateWaitingJobs", "GlueCEStateRunningJobs", "GlueCEStateEstimatedResponseTime"), "0"),
}


def glue_ad(kind: NodeClass, pool: str, pool_kind: str) -> Ad:
    minutes = str(_NO_LIMIT if kind.max_time_s is None else kind.max_time_s // 60)
    return _DERIVED | {
        "GlueCEPolicyMaxCPUTime": minutes,
        "GlueCEPolicyMaxWallClockTime": minutes,
        "GlueCEInfoLRMSType": quote(_SYSTEMS.get(pool_kind, pool_kind)),
        "GlueCEInfoTotalCPUs": str(kind.capacity.get("cpus", 0) * max(1, len(kind.nodes))),
        "GlueCEName": quote(kind.queue or pool),
        "GlueCEUniqueID": quote(f"{pool}/{kind.queue}" if kind.queue else pool),
    }
