"""From a site's configuration to what the core works with. The server and the simulator both come through here.

A plug-in needs only the names below.
"""

from anyq.core.model import Demand
from anyq.core.rules import Rules
from anyq.nodes import NodeClass

__all__ = ["Demand", "NodeClass", "Rules"]
