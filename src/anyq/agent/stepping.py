"""What a task's supervisor does for its job steps: it provides `srun`, and delivers signals."""

from __future__ import annotations

import io
import os
import signal

from anyq.agent import imitations, processes
from anyq.agent.child import Child

SIGNAL = signal.SIGRTMIN + 4  # Its value is from `pack_signal`.
_SCOPES = ("steps", "batch", "all")
# Read now, since a spawner gives up the agent's archive when it switches to its user.
_SOURCES = {
    f"anyq/agent/{name}": __spec__.loader.get_data(os.path.join(os.path.dirname(__file__), name))  # type: ignore[union-attr]
    for name in ("imitations.py", "switches.py", "step.py", "srun.py")
}
_MAIN = "import sys\nfrom anyq.agent.srun import main\nsys.exit(main(sys.argv[1:]))\n"


def srun_program() -> bytes:
    """A zipapp of its own, since the task's user may be unable to read the agent's."""
    import zipfile

    sources = _SOURCES | {"anyq/__init__.py": b"", "anyq/agent/__init__.py": b"", "__main__.py": _MAIN.encode()}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, content in sources.items():
            bundle.writestr(zipfile.ZipInfo(name), content)
    return os.fsencode(imitations.first_line("-IS")) + archive.getvalue()


def pack_signal(number: int, scope: str) -> int:
    return number * len(_SCOPES) + _SCOPES.index(scope)


def obey(child: Child, value: int) -> None:
    number, scope = divmod(value, len(_SCOPES))
    if 0 < number < signal.NSIG:
        send(child, number, _SCOPES[scope])


def send(child: Child, number: int, scope: str) -> None:
    if scope != "batch":
        members, mark = child.addressees(child.members()), f"{imitations.IN_STEP}=1".encode()
        processes.send([each for each in members if scope == "all" or processes.has_variable(each.pid, mark)], number)
    elif not child.has_exited:
        os.kill(child.pid, number)
