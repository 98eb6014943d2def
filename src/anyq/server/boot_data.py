"""The cloud-init document that turns a stock image into an agent's VM."""

import base64
import json

from anyq.agent.recipe import Json
from anyq.config.clouds import CloudConfig
from anyq.server import bundle

LOADER = "/var/lib/anyq-agent/loader.pyz"
EC2_METADATA_SERVICE = ("169.254.169.254", 80)


def for_agent(config: CloudConfig, invitation: Json, door: tuple[str, int]) -> str:
    """It holds the VM's secret.

    `invitation` has the door's credentials, the `instance` and `pool`, the agent's `name`, the `owner` whose tasks it
    runs, and perhaps `life_s`, after which the VM powers off whatever it is doing.
    """
    patience_s = [float(config.boot_timeout), float(config.boot_timeout + config.idle_timeout)]
    invitation = invitation | {"addresses": [config.way_to(door)], "patience_s": patience_s}
    if config.spot:
        invitation = {"spot_notices": EC2_METADATA_SERVICE} | invitation
    loader = base64.b64encode(bundle.loader(json.dumps(invitation, sort_keys=True))).decode()
    owner = invitation["owner"]
    document = {
        "users": ["default", *([] if owner in (None, "root") else [{"name": owner, "shell": "/bin/sh"}])],
        "write_files": [{"path": LOADER, "permissions": "0600", "encoding": "b64", "content": loader}],
        "runcmd": [[config.python, "-I", LOADER]],
        "power_state": {"mode": "poweroff"},  # Once the agent has left, so that a forgotten VM costs no more.
    }
    return f"#cloud-config\n{json.dumps(document, ensure_ascii=False)}\n"
