"""Whether the server will outlive its user's login."""

import configparser
import contextlib
import glob
import os
import pwd
from pathlib import Path


def ends_with_login(root: str = "") -> bool:
    """Whether systemd will end this process when its user logs out."""
    with contextlib.suppress(OSError, KeyError, configparser.Error):
        settings = configparser.ConfigParser(strict=False, interpolation=None)
        drop_ins = sorted(
            glob.glob(f"{root}/usr/lib/systemd/logind.conf.d/*.conf")
            + glob.glob(f"{root}/etc/systemd/logind.conf.d/*.conf"),
            key=os.path.basename,
        )
        settings.read([f"{root}/etc/systemd/logind.conf", *drop_ins])
        login, user = settings["Login"], pwd.getpwuid(os.geteuid()).pw_name
        if only := login.get("KillOnlyUsers", "").split():
            kills = user in only
        else:
            kills = login.get("KillUserProcesses", "no").lower() in ("yes", "true", "on", "1")
        is_spared = user in login.get("KillExcludeUsers", "root").split()
        return kills and not is_spared and "/session-" in Path(f"{root}/proc/self/cgroup").read_text()
    return False
