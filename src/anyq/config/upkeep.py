"""The [upkeep] table."""

from typing import Literal

from msgspec import Struct

from anyq.config.values import Mib, Seconds


class UpkeepConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    log_format: Literal["text", "json"] = "text"
    log_size: Mib = Mib(20)
    keep_history: Seconds = Seconds(90 * 86400)
    remove_output: bool = False  # A pruned job's folder of default output. A shared server never removes one.
