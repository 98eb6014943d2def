"""LSF 10.1, as IBM's command reference describes it."""

import json
import re

from tests.pools.standins.cluster import HOSTS, MAX_JOBS, Complaint, Job, StandIn, total

QUEUE = """\
QUEUE: {name}
  -- For {name} jobs.{default}

PARAMETERS/STATISTICS
PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV
 30    0  Open:Active       -    -    -    -     0     0     0     0     0    0
{limits}
SCHEDULING POLICIES:  FAIRSHARE  {policy}

USERS: all
HOSTS:  {hosts}
"""
SHORT = {"default": "  This is the default queue.", "limits": "\n RUNLIMIT\n 60.0 min\n", "policy": ""}
LONG = {"default": "", "limits": "", "policy": "EXCLUSIVE"}
GPUS = """\
HOST_NAME   gpu_id            gpu_model   gpu_driver   gpu_factor   numa_id
big2             0 NVIDIAA100_SXM4_40GB   535.104.05          8.0         0
                 1 NVIDIAA100_SXM4_40GB   535.104.05          8.0         0
"""
RULE = "-" * 78 + "\n\n"


def table(command, arguments, rows):
    """`-o FIELDS -json`. A field that the command does not have fails the test."""
    option, fields, form = arguments
    assert (option, form) == ("-o", "-json")
    records = [{name.upper(): str(row[name.lower()]) for name in fields.split()} for row in rows]
    return json.dumps({"COMMAND": command, "JOBS" if command == "bjobs" else "HOSTS": len(rows), "RECORDS": records})


def folded(line):
    return "\n".join([line[:79], *(" " * 21 + line[start : start + 58] for start in range(79, len(line), 58))])


def exit_code(job):
    return job.status if job.status >= 0 else 128 - job.status


class Lsf(StandIn):
    def programs(self):
        return {
            "blaunch": """[ "$1 $3" = "-z -no-shell" ] || exit 2
                hosts=$2; shift 3; for HOSTNAME in $hosts; do "$@" & done; wait"""
        }

    def variables(self, job):
        slots = " ".join(f"{host} {job.chunks[0][0]['cpus']}" for host in job.hosts)
        return {"LSB_JOBID": job.id, "LSB_MCPU_HOSTS": f"{slots} "}

    def do_lsid(self):
        return "IBM Spectrum LSF Standard 10.1.0.13, Apr 15 2022\n\nMy cluster name is lab\nMy master name is head\n"

    def do_lshosts(self, *arguments):
        if arguments == ("-gpu", "-w"):
            return GPUS
        rows = [
            {"host_name": host, "type": "X86_64", "ncpus": has["cpus"], "maxmem": f"{has['mem'] // 1024}G"}
            | {"maxtmp": f"{has.get('disk', 100)}M", "resources": "(avx2)"}
            for host, has in HOSTS.items()
        ]
        return table("lshosts", arguments, rows)

    def do_bhosts(self, option, *arguments):
        if option == "-s":
            taken = self.used("big2")["widget"]
            return f"RESOURCE     TOTAL   RESERVED   LOCATION\nwidget   {3 - taken}.0   {taken}.0   big2\n"
        assert option == "-X"
        rows = [
            {"host_name": host, "status": "closed_Full" if used["cpus"] == has["cpus"] else "ok", "max": has["cpus"]}
            | {"njobs": used["cpus"], "ngpus": has["gpus"] or "-", "ngpus_alloc": used["gpus"]}
            for host, has in HOSTS.items()
            for used in [self.used(host)]
        ]
        return table("bhosts", arguments, rows)

    def do_bqueues(self, *arguments):
        assert arguments in (("-l", "-u", self.user), ("-l",))
        short = QUEUE.format(name="short", hosts="small1 small2+1", **SHORT)
        theirs = "" if "-u" in arguments else RULE + QUEUE.format(name="theirs", hosts="big1", **LONG)
        return short + RULE + QUEUE.format(name="long", hosts="bigs/", **LONG) + theirs

    def do_bmgroup(self, *arguments):
        assert arguments == ("-r", "-w")
        return "GROUP_NAME    HOSTS          GROUP_ADMIN\nbigs          big1 big2      ( - )\n"

    def do_busers(self, *arguments):
        assert arguments == ("-w", self.user)
        heading = "USER/GROUP JL/P MAX NJOBS PEND RUN SSUSP USUSP RSV MPEND PJOBS MPJOBS"
        return f"{heading}\nana - - 0 0 0 0 0 0 - 0 {MAX_JOBS}\n"

    def do_bsub(self):
        options = self.directives("#BSUB", "-H -rn -x", "-c -cwd -G -gpu -J -Jd -m -M -n -o -P -q -R -sp -u -W")
        (queue,) = options["-q"]
        if queue == "short" and int(options.get("-W", [0])[0]) > 60:
            raise Complaint("RUNLIMIT: Cannot exceed queue's hard limit(s). Job not submitted.")
        if queue == "short" and "-x" in options:
            raise Complaint("Queue does not accept EXCLUSIVE jobs. Job not submitted.")
        if self.is_full():
            raise Complaint("User <ana>: Pending job threshold reached. Job not submitted.")
        job = Job(self.stdin, options, queue, self._chunks(options), "-H" in options)
        return f"Job <{self.accept(job)}> is submitted to queue <{queue}>.\n"

    def _chunks(self, options):
        sections = dict(re.fullmatch(r"(select|rusage|span)\[(.*)\]", each).groups() for each in options["-R"])
        slots = int(options["-n"][0])
        cpus = int(re.fullmatch(r"hosts=1|ptile=(\d+)", sections["span"])[1] or slots)
        amounts = {"cpus": cpus}
        for term in filter(None, sections.get("rusage", "").split(":")):
            name, amount = re.fullmatch(r"(mem|tmp|widget)=(\d+)(?:MB)?/host", term).groups()
            amounts[name.replace("tmp", "disk")] = int(amount)
        for value in options.get("-gpu", []):
            amounts["gpus"] = int(re.fullmatch(r"num=(\d+)/host:j_exclusive=yes", value)[1])
        excluded = [re.fullmatch(r"type==any|hname!='(\w+)'", each)[1] for each in sections["select"].split(" && ")]
        hosts = options["-m"][0].split() if "-m" in options else HOSTS
        return [(amounts, [host for host in hosts if host not in excluded])] * (slots // cpus)

    def do_bjobs(self, *arguments):
        if arguments[0] == "-l":
            return self._heading(self.jobs[arguments[1]])
        if arguments[:3] == ("-r", "-u", "all"):
            if not (running := [job for job in self.jobs.values() if job.phase == "running"]):
                raise Complaint("No running job found")
            return table("bjobs", arguments[3:], list(map(self._row, running)))
        assert arguments[:2] == ("-a", "-u")
        return table("bjobs", arguments[3:], list(map(self._row, self.owned_by(arguments[2]))))

    def do_bhist(self, long, option, _logs, by_user, user, *ids):
        assert (long, option, by_user) == ("-l", "-n", "-u")
        jobs = [job for job in self.owned_by(user) if job.id in ids]
        if not jobs:
            raise Complaint("No matching job found")
        return RULE.join(f"\n{folded(self._heading(job))}\n{self._last_event(job)}\n" for job in jobs)

    def do_bkill(self, *ids):
        jobs = self.known(ids, "Job <{}>: No matching job found")
        jobs = self.callers(jobs, "Job <{}>: User permission denied")
        for job in jobs:
            self.cancel(job)
        return "".join(f"Job <{job.id}> is being terminated\n" for job in jobs)

    def do_bmod(self, option, value, native_id):
        self.jobs[native_id].options[option] = [value]
        return f"Parameters of job <{native_id}> are being changed\n"

    def do_bresume(self, native_id):
        self.jobs[native_id].is_held = False
        return f"Job <{native_id}> is being resumed\n"

    def _row(self, job):
        is_done = job.status == 0 and not job.is_cancelled
        states = {"pending": "PEND", "held": "PSUSP", "running": "RUN", "ended": "DONE" if is_done else "EXIT"}
        return {
            "jobid": job.id,
            "stat": states[job.phase],
            "user": job.user,
            "proj_name": job.options.get("-P", ["default"])[0],
            "nalloc_slot": total(job, "cpus") if job.hosts else "",
            "gpu_num": total(job, "gpus") or "",
            "job_description": job.options["-Jd"][0],
            "output_file": job.options["-o"][0],
            "sub_cwd": "$HOME",
            "exit_code": exit_code(job) if job.status else "",
            "exit_reason": "TERM_OWNER: job killed by owner" if job.is_cancelled and job.phase == "ended" else "",
            "pend_reason": "Job was suspended by the user while pending;" if job.phase == "held" else "",
        }

    def _heading(self, job):
        name, tag, project = (job.options.get(each, ["default"])[0] for each in ("-J", "-Jd", "-P"))
        return f"Job <{job.id}>, Job Name <{name}>, User <{job.user}>, Project <{project}>, Job Description <{tag}>"

    def _last_event(self, job):
        if job.status is None:
            return "Mon Mar  2 10:15:00: Submitted from host <head>;"
        ending = f"Exited with exit code {exit_code(job)}" if job.status else "Done successfully"
        return folded(f"Mon Mar  2 10:15:09: {ending}. The CPU time used is 0.1 seconds;")
