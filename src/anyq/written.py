"""Job attributes by which a reader tells the server what a file wrote, where only the site knows what it means.

docs/routes.md says how habits and pools' settings use them.
"""

RESOURCE = "Resource_"  # With a resource's name: its value as written.
ASSUMED = "Assumed_"  # With "memory", "disk" or "gpus": the request is the reader's guess, which a habit may replace.
UNITLESS = "Unitless_"  # With "memory" or "disk": the total, in the site's unit for LSF.
NEEDS_CPU_TIME = "NeedsCpuTime"  # The CPU time is one that the job must be given, and not only a limit.
# Starts the `system_reason` of a job that only site resources keep to its system. Their names follow.
FOR_RESOURCES = "it asks for the site's resource "

REQUEST_KEYS = {"memory": "memory_mib", "disk": "disk_mib", "gpus": "gpus"}
