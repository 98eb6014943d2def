"""This host's agent outlives its server, but must not outlive an upgrade."""

from tests.system.injected import inject
from tests.system.user import GATED

ANOTHER_RELEASE = """
import sys
if "anyq.server.detached" in sys.orig_argv:
    from anyq.server import bundle
    packed = bundle.packed
    bundle.packed = lambda: b"#!another release\\n" + packed()
"""
PRINT_BUNDLE = r"grep -ao 'agent-[0-9a-f]*\.pyz' /proc/$PPID/cmdline"


def test_a_new_agent_takes_up_the_tasks_of_an_earlier_releases(anyq):
    earlier = anyq("run", "--", "sh", "-c", PRINT_BUNDLE).stdout
    job = anyq.sh(GATED)
    anyq.until_running(job)
    anyq("server", "stop")

    inject(anyq, ANOTHER_RELEASE)
    assert anyq("run", "--", "sh", "-c", PRINT_BUNDLE).stdout != earlier
    anyq.write("go", "")
    anyq.finish(job)
    assert anyq.lines("starts") == anyq.lines("ends") == ["0"]
