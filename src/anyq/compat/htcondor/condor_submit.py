"""`condor_submit`."""

from __future__ import annotations

import re

from anyq.compat.htcondor.handing import report, submit
from anyq.compat.htcondor.words import Words
from anyq.compat.main import Verbatim
from anyq.formats.htcondor.reader import read_submit_file
from anyq.formats.submission import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.submission import Submission
    from anyq.spec import JobSpec, Overrides

USAGE = """Usage: condor_submit [options] [<attrib>=<value>] [- | <submit-file>]
    This is anyq's condor_submit. [options] are
	-file <submit-file>	the same as naming it
	-terse			print only the range of job ids
	-append <line>		define this just before the queue statement; may be repeated
	-queue <queue-opts>	the queue statement, for a file that has none; it must come last
	-batch-name <name>	name the job
	-maxjobs <count>	submit nothing if there would be more jobs than this
	-disable		do not check that input files exist
    `anyq plan FILE` says what would be submitted."""
_WITHOUT_EFFECT = ("single-cluster", "unused", "factory", "allow-crlf-script", "debug")
_QUEUE = r"(?im)^[ \t]*queue(?:[ \t]*$|[ \t]+[^=\s]|\()"


class _Wishes:
    def __init__(self, arguments: list[str]) -> None:
        self.file, self.most, self.is_terse = "-", 0, False
        self.queue: str | None = None
        self.defined: list[str] = []
        self.appended: list[str] = []
        self.overrides: Overrides = {}
        words = Words(arguments, USAGE, "ERROR: anyq's condor_submit does not take {}")
        for word in words:
            if not words.is_option and re.match(r"\+?[\w.]+\s*=", word):
                self.defined.append(word)
            elif not words.is_option:
                self.file = word
            else:
                self._take(words)

    def _take(self, words: Words) -> None:
        if words.means("file", 2):
            self.file = words.value()
        elif words.means("terse", 3):
            self.is_terse = True
        elif words.means("append"):
            self.appended.append(words.value())
        elif words.means("queue"):
            self.queue = " ".join(words.rest())
        elif words.means("batch-name"):
            self.overrides["name"] = words.value()
        elif words.means("maxjobs", 3):
            self.most = words.count()
        elif words.means("disable", 2):
            self.appended.append("skip_filechecks = true")
        elif not any(words.means(name, 2) for name in _WITHOUT_EFFECT):
            raise words.refusal()

    def read(self, submission: Submission) -> JobSpec:
        try:
            text = read_text(self.file) if self.file != "-" else "" if self.queue is not None else read_text(0)
        except OSError as error:
            raise Verbatim(f"\nERROR: Failed to open command file ({self.file}) ({error.strerror})") from None
        queues = [line for line in self.appended if re.match(_QUEUE, line)]
        queues += [] if self.queue is None else [f"queue {self.queue}"]
        if queues and re.search(_QUEUE, text):
            raise Verbatim("\nERROR: -queue is given, and the submit file has a queue statement of its own")
        if queues or not (re.search(_QUEUE, text) or re.search(r"(?im)^[ \t]*include\b", text)):
            text = "\n".join([text, *(queues or ["queue"])])
        appended = [line for line in self.appended if line not in queues]
        job = read_submit_file("<stdin>" if self.file == "-" else self.file, text, self.defined, submission, appended)
        if self.most and _size(job) > self.most:
            raise Verbatim(f"\nERROR: Number of submitted jobs would exceed {self.most}")
        return job


def _size(job: JobSpec) -> int:
    return sum(part["count"] for part in job["parts"])


def main(words: list[str]) -> int:
    wishes = _Wishes(words)

    def tell(job: JobSpec, cluster: int) -> None:
        if wishes.is_terse:
            print(f"{cluster}.0 - {cluster}.{_size(job) - 1}")
        else:
            report(_size(job), cluster)

    return submit(wishes.read, wishes.overrides, tell)
