"""`condor_submit_dag`."""

from __future__ import annotations

import os

from anyq import rescue
from anyq.compat.htcondor.handing import report, submit
from anyq.compat.htcondor.words import Words
from anyq.compat.main import Verbatim
from anyq.formats import uncollected
from anyq.formats.dagman.reader import read_dag

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.submission import Submission
    from anyq.spec import JobSpec, Overrides

USAGE = """Usage: condor_submit_dag [options] <dag-file>
    This is anyq's condor_submit_dag. [options] are
	-force			set rescue files and the old log aside, and run every node
	-AutoRescue <0|1>	whether to skip the nodes that the newest rescue file names
	-maxjobs <count>	run at most this many jobs and scripts at once
	-batch-name <name>	name the job
	-priority <number>	the job's priority"""
# anyq sends no mail, keeps no idle jobs in any queue, and passes the whole environment on.
_WITHOUT_EFFECT = ("verbose", "import_env", "update_submit", "suppress_notification", "allowversionmismatch")
_WITHOUT_EFFECT_WITH_A_VALUE = ("maxidle", "notification", "debug", "include_env")
_RULE = "-" * 71


def main(arguments: list[str]) -> int:
    files, is_forced, resumes, most = [], False, True, 0
    overrides: Overrides = {}
    words = Words(arguments, USAGE, "ERROR: anyq's condor_submit_dag does not take {}")
    for word in words:
        if not words.is_option:
            files.append(word)
        elif words.means("force"):
            is_forced = True
        elif words.means("autorescue", 5):
            resumes = bool(words.count())
        elif words.means("maxjobs", 4):
            most = words.count()
        elif words.means("batch-name", 3) or words.means("batch_name", 3):
            overrides["name"] = words.value()
        elif words.means("priority"):
            overrides["priority"] = words.count(is_signed=True)
        elif any(words.means(name, 3) for name in _WITHOUT_EFFECT_WITH_A_VALUE):
            words.value()
        elif not any(words.means(name, 3) for name in _WITHOUT_EFFECT):
            raise words.refusal()
    if len(files) != 1:
        raise words.refusal("ERROR: name one DAG file")
    name, log = files[0], f"{files[0]}.dagman.log"
    if not os.path.isfile(name):
        raise Verbatim("ERROR: Provided file path does not exist")

    def read(submission: Submission) -> JobSpec:
        job = uncollected(read_dag, name, submission.read(name), [], submission, resumes and not is_forced)
        job["graph"]["log"] = submission.absolute(log)
        if most:
            job["throttle"] = most
        if is_forced:
            rescue.set_aside(submission.absolute(name))
            if os.path.exists(log):
                os.replace(log, f"{log}.old")
        return job

    submit(read, overrides, lambda _, cluster: report(1, cluster))
    print(_RULE, f"{'Log of the life of condor_dagman itself':51}: {log}", "", _RULE, sep="\n")
    return 0
