"""Jobs that write down what happens to them, so that a test need not take anyq's word for it."""

import psutil

from tests.testbed import wait_until

# The child leaves the task's session and outlasts every notice, as a daemon would.
_SCRIPT = """
name=$0
note() { echo "$(date +%s.%N)" >> "$name.$1"; }
for pid in $(cat ./*.pids 2> /dev/null); do [ ! -e "/proc/$pid" ] || echo "$pid" >> "$name.saw"; done
trap 'note notices' USR1
if [ -n "$1" ]; then
    trap 'note notices' TERM
    setsid sh -c 'trap "" USR1; trap ": > $0.asked" TERM; echo $$ >> $0.pids
        until [ -e $0.child.go ]; do sleep 0.05; done' "$name" &
    until grep -qsx $! "$name.pids"; do sleep 0.01; done
fi
echo $$ >> "$name.pids"
note starts
until [ -e "$name.go" ]; do sleep 0.05; done
"""


class Witness:
    """It runs until it is told to end. A stubborn one outlasts TERM, and has a child that does."""

    def __init__(self, anyq, *options, stubborn=False):
        self.anyq, self.name = anyq, f"w{len(list(anyq.work.glob('*.job')))}"
        anyq.write(f"{self.name}.job", "")
        self.id = anyq.submit(*options, "--", "sh", "-c", _SCRIPT, self.name, *["stubborn"] * stubborn)

    def _noted(self, what, kind):
        return [kind(line) for line in self.anyq.lines(f"{self.name}.{what}") if line]

    def starts(self):
        return self._noted("starts", float)

    def notices(self):
        return self._noted("notices", float)

    def pids(self):
        return self._noted("pids", int)

    def saw(self):
        """The processes of witnesses that existed when it started."""
        return self._noted("saw", int)

    def started(self, count=1):
        wait_until(lambda: len(self.starts()) >= count)
        return self

    def stopped(self):
        """For each of its processes. A shell cannot stop while it waits in vfork for a child that has."""
        at_rest = (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
        return [psutil.Process(pid).status() in at_rest for pid in self.pids()]

    def show(self):
        return self.anyq.json("show", self.id)

    def why(self):
        return self.anyq("why", self.id).stdout

    def leave_child_behind(self):
        """Return once the child has been asked to end, in vain."""
        self.anyq.write(f"{self.name}.go", "")
        wait_until((self.anyq.work / f"{self.name}.asked").exists)

    def let_go(self):
        for whom in ("go", "child.go"):
            self.anyq.write(f"{self.name}.{whom}", "")

    def finish(self):
        """Return how each attempt ended."""
        self.let_go()
        return [each["state"] for each in self.anyq.finish(self.id)["attempts"]]
