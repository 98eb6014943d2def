"""OpenPBS and Torque, as their manuals and sources describe them."""

import re
import textwrap

from tests.pools.standins.cluster import HOSTS, MAX_JOBS, QUEUES, Complaint, Job, StandIn, total


def block(heading, attributes):
    """qstat breaks a line at the margin, wherever that falls, and goes on after a tab."""
    options = {"subsequent_indent": "\t", "drop_whitespace": False, "expand_tabs": False}
    lines = (textwrap.fill(f"    {name} = {value}", 78, **options) for name, value in attributes.items())
    return "\n".join([heading, *lines, "\n"])


def size_mib(text):
    return int(re.fullmatch(r"(\d+)mb", text)[1])


def queue_of(host):
    return "short" if host in QUEUES["short"] else "long"


class Pbs(StandIn):
    id_suffix = ".head"

    def do_pbsnodes(self, option):
        if option == "--version":
            return self.version_line
        assert option == "-a"
        blocks = ([host, *(f"     {key} = {value}" for key, value in self.node(host).items()), "\n"] for host in HOSTS)
        return "".join(map("\n".join, blocks))

    def do_qstat(self, *arguments):
        options, ids = {each for each in arguments if each[0] == "-"}, [each for each in arguments if each[0] != "-"]
        if options == {"-B", "-f"}:
            return block("Server: head", {"server_state": "Active", "default_queue": "short", **self.server})
        if options == {"-Q", "-f"}:
            common = {"queue_type": "Execution", "enabled": "True", "started": "True"}
            own = {
                "short": {"resources_max.walltime": "01:00:00"},
                "long": {"acl_group_enable": "True", "acl_groups": "chemistry,physics"},
                "theirs": {"acl_user_enable": "True", "acl_users": "bo"},
            }
            return "".join(
                block(f"Queue: {name}", common | own[name] | self.queue(queue_of(QUEUES[name][0]))) for name in QUEUES
            )
        if options in ({"-f"}, {"-f", "-t"}) and not ids:
            options, ids = {"-f"}, [job.id for job in self.jobs.values() if self.is_listed(job)]
        else:
            assert ids, arguments
        assert options in self.status_options, arguments
        jobs = self.known(ids, "qstat: Unknown Job Id {}")
        hidden = [job for job in jobs if "-x" not in options and not self.is_listed(job)]
        for job in hidden:
            self.stderr += f"qstat: {job.id} Job has finished, use -x or -H to obtain historical job information\n"
        return "".join(block(f"Job Id: {job.id}", self._attributes(job)) for job in jobs if job not in hidden)

    def do_qselect(self, option, user):
        assert option == "-u"
        return "".join(f"{job.id}\n" for job in self.owned_by(user) if self.is_listed(job))

    def do_qsub(self):
        options = self.directives("#PBS", self.flags, "-a -A -e -j -l -m -M -N -o -p -q -r -S -v -W")
        resources = dict(term.split("=", 1) for value in options["-l"] for term in value.split(","))
        if unknown := resources.keys() - {"walltime", "cput", *self.job_resources}:
            raise Complaint(f"qsub: Unknown resource: {min(unknown)}")
        assert re.fullmatch(r"[A-Za-z][\w.+-]*", options["-N"][0], re.ASCII) and options["-r"] == ["n"]
        if options["-q"] == ["short"] and resources.get("walltime", "") > "01:00:00":
            raise Complaint("qsub: Job violates queue and/or server resource limits")
        if self.is_full():
            raise Complaint(self.full)
        job = Job(self.stdin, options, options["-q"][0], list(self.chunks(resources)), "-h" in options)
        return f"{self.accept(job)}\n"

    def do_qdel(self, *ids):
        for job in self.callers(self.known(ids, "qdel: Unknown Job Id {}"), "qdel: Unauthorized Request  {}"):
            self.cancel(job)
        return ""

    def do_qalter(self, option, value, native_id):
        self.jobs[native_id].options[option] = [value]
        return ""

    def do_qrls(self, native_id):
        self.jobs[native_id].is_held = False
        return ""

    def variables(self, job):
        nodefile = self.folder / job.id
        nodefile.write_text("".join(f"{host}\n" * self.lines_per_host(job) for host in job.hosts))
        return {"PBS_JOBID": job.id, "PBS_NODEFILE": str(nodefile)}

    def _attributes(self, job):
        letter = {"pending": "Q", "held": "H", "running": "R", "ended": self.ended_letter}[job.phase]
        return {
            "Job_Name": job.options["-N"][0],
            "Job_Owner": f"{job.user}@head",
            "job_state": letter,
            "Output_Path": f"head:{job.options['-o'][0]}",
            **({"Account_Name": job.options["-A"][0]} if "-A" in job.options else {}),
            "Variable_List": f"PBS_O_HOME=/home/ana,PBS_O_LOGNAME=ana,{job.options['-v'][0]},PBS_O_HOST=head",
            **self.resources(job),
            **(self.ending(job) if job.phase == "ended" else {}),
        }


def exit_status(job):
    return job.status if job.status >= 0 else 256 - job.status


class OpenPbs(Pbs):
    version_line = "pbs_version = 23.06.06\n"
    flags = "-h -V"
    job_resources = ("select", "place")
    status_options = ({"-f"}, {"-f", "-x"})
    ended_letter = "F"
    full = "qsub: would exceed complex's per-user limit"

    @property
    def server(self):
        settings = {"max_queued": f"[u:PBS_GENERIC={MAX_JOBS}]", "query_other_jobs": "True"}
        return settings | {"job_history_enable": "True", "pbs_version": "23.06.06"}

    def programs(self):
        return {
            "pbsdsh": """[ "$1 $3" = "-n --" ] || exit 2
                HOSTNAME=$(sed -n "$(($2 + 1))p" "$PBS_NODEFILE"); shift 3; cd /; exec "$@\""""
        }

    def queue(self, name):
        return {"default_chunk.Qlist": name}

    def node(self, host):
        def resources(prefix, amounts):
            shown = {"ncpus": amounts["cpus"], "mem": f"{amounts['mem'] * 1024}kb"}
            if HOSTS[host]["gpus"]:
                shown |= {"ngpus": amounts["gpus"], "widget": amounts["widget"], "scratch": f"{amounts['disk']}mb"}
            return {f"{prefix}.{name}": value for name, value in shown.items()}

        used = self.used(host)
        labels = {"arch": "linux", "host": host, "vnode": host, "Qlist": queue_of(host)}
        labels |= {"gpu_model": "a100"} if HOSTS[host]["gpus"] else {}
        return {
            "Mom": host,
            "state": "job-busy" if used["cpus"] == HOSTS[host]["cpus"] else "free",
            **{f"resources_available.{name}": value for name, value in labels.items()},
            **resources("resources_available", HOSTS[host]),
            **resources("resources_assigned", used),
        }

    def chunks(self, resources):
        assert re.fullmatch(r"(free|pack|scatter)(:excl(host)?)?", resources["place"])
        for chunk in resources["select"].split("+"):
            count, *terms = chunk.split(":")
            asked = dict(term.split("=") for term in terms)
            asked.pop("mpiprocs", None)
            amounts = {"cpus": int(asked.pop("ncpus")), "gpus": int(asked.pop("ngpus", 0))}
            amounts |= {"mem": size_mib(asked.pop("mem", "0mb")), "disk": size_mib(asked.pop("scratch", "0mb"))}
            amounts["widget"] = int(asked.pop("widget", 0))
            labels = {f"resources_available.{name}": value for name, value in asked.items()}
            yield from [(amounts, [host for host in HOSTS if labels.items() <= self.node(host).items()])] * int(count)

    def resources(self, job):
        cpus, mem, gpus = (total(job, name) for name in ("cpus", "mem", "gpus"))
        totals = {"ncpus": cpus, "mem": mem and f"{mem}mb", "ngpus": gpus}
        return {f"Resource_List.{name}": value for name, value in totals.items() if value}

    def lines_per_host(self, job):
        return int(next(iter(re.findall(r"mpiprocs=(\d+)", job.script)), 1))

    def is_listed(self, job):
        return job.phase != "ended"

    def ending(self, job):
        if job.process is None:
            return {}
        how = "terminated" if job.is_cancelled else "failed" if job.status else "finished"
        comment = f"Job run at Mon Mar 02 at 10:15 on ({job.hosts[0]}:ncpus=1) and {how}"
        return {"comment": comment, "Exit_status": exit_status(job)}


class Torque(Pbs):
    version_line = "Version: 6.1.3\n"
    flags = "-h -n -V"
    job_resources = ("nodes", "mem", "file")
    status_options = ({"-f"},)
    ended_letter = "C"
    full = "qsub: submit error (Maximum number of jobs already in queue for user MSG=total number of jobs exceeds ...)"

    @property
    def server(self):
        return {"keep_completed": 300, "operators": "ana@head", "pbs_version": "6.1.3"}

    def programs(self):
        return {
            "pbsdsh": """[ "$1 $2" = "-u --" ] || exit 2
                shift 2; cd /; for HOSTNAME in $(uniq "$PBS_NODEFILE"); do "$@" & done; wait"""
        }

    def queue(self, name):
        return {"resources_default.neednodes": name, "max_user_queuable": MAX_JOBS}

    def node(self, host):
        total, used = HOSTS[host], self.used(host)
        memory = {"physmem": total["mem"], "totmem": total["mem"] + 512, "availmem": total["mem"] + 512 - used["mem"]}
        status = "opsys=linux,uname=Linux n 3.10.0 #1 SMP Mon Mar 2 10:15:00 UTC 2020 x86_64,gres=,"
        status += ",".join(f"{name}={mib * 1024}kb" for name, mib in memory.items())
        node = {
            "state": "free",
            "np": total["cpus"],
            "properties": queue_of(host),
            "ntype": "cluster",
            "status": status,
        }
        if used["cpus"]:
            node["jobs"] = f"0-{used['cpus'] - 1}/1.head"
        if total["gpus"]:
            states = ["Exclusive" if n < used["gpus"] else "Unallocated" for n in range(total["gpus"])]
            gpus = (f"gpu[{n}]=gpu_product_name=A100-SXM4-40GB;gpu_state={each}" for n, each in enumerate(states))
            node |= {"gpus": total["gpus"], "gpu_status": ",".join(gpus), "status": f"{status},size=900kb:1024000kb"}
        return node

    def chunks(self, resources):
        for chunk in resources["nodes"].split("+"):
            first, *terms = chunk.split(":")
            counts = dict(term.split("=") for term in terms if "=" in term)
            assert counts.keys() <= {"ppn", "gpus"}
            amounts = {"cpus": int(counts["ppn"]), "gpus": int(counts.get("gpus", 0))}
            amounts["mem"] = size_mib(resources.get("mem", "0mb"))
            hosts = [host for host in HOSTS if {term for term in terms if "=" not in term} <= {queue_of(host)}]
            yield from [(amounts, hosts)] * int(first) if first.isdigit() else [(amounts, [first])]

    def resources(self, job):
        each = job.chunks[0][0]
        shown = {
            "exec_host": "+".join(f"{host}/0-{each['cpus'] - 1}" for host in job.hosts),
            "exec_gpus": "+".join(f"{host}-gpu/{n}" for host in job.hosts for n in range(each["gpus"])),
            "Resource_List.mem": each["mem"] and f"{each['mem']}mb",
        }
        return {name: value for name, value in shown.items() if value}

    def lines_per_host(self, job):
        return job.chunks[0][0]["cpus"]

    def is_listed(self, job):
        return True

    def ending(self, job):
        return {} if job.process is None else {"exit_status": 271 if job.is_cancelled else exit_status(job)}
