"""What the suite `commands` times: a line for each command and request. What changes the site comes last."""

SPEC = {"format": "command", "name": "job", "pools": ["lab"]}
SPEC["parts"] = [{"count": 1, "command": {"argv": ["true"], "cwd": "/"}}]
HERE = SPEC | {"pools": ["here"]}

FILES = {
    "job.sh": "#!/bin/sh\n#SBATCH --hold\ntrue\n",
    "job.sub": "executable = /bin/true\nhold = true\nqueue\n",
    "list.sub": "executable = /bin/true\nhold = true\narguments = $(Item)\nqueue from list.txt\n",
    "job.dag": "JOB A job.sub\nJOB B job.sub\nPARENT A CHILD B\n",
    "trace.swf": "1 0 0 10 1 -1 -1 1 20 -1 1 1 1 1 1 1 -1 -1\n",
}

# `array` is a job of which a tenth has run, `job` a separate one that waits, and `jobs` a hundredth of those. Each
# also has its imitated id, as `array_alias`. `nodes` is a fifth of the nodes.
READING = """
anyq jobs
anyq jobs --all
anyq jobs --json
anyq jobs --search sweep-77
anyq show {job}
anyq show {array}
anyq show {array} --all
anyq show {array} --json
anyq show {array} --failed
anyq logs {array}
anyq why {job}
anyq why {array}
anyq wait {ended}
anyq plan --pool lab -- true
anyq plan --pool lab --cpus 8 --array 1-1000000 -- true
anyq plan --pool lab --nodes 2 --cpus 16 --copies 8 -- true
anyq pools
anyq nodes
anyq nodes --long
anyq nodes --json
anyq availability
anyq shares
anyq usage
anyq history
anyq drain
anyq lease list
anyq peer list
anyq credentials
anyq simulate trace.swf --cpus 4
anyq completion bash
anyq init --print
anyq compat
anyq server status
anyq server backup backup.tar
squeue
squeue -j {job_alias}
squeue -t running
sacct
sacct -X -P -j {array_alias}
sacct -j {job_alias}
sinfo
sinfo -N
scontrol show job {job_alias}
condor_q
condor_q -totals
condor_q {job_alias}
condor_q -run
condor_q -constraint ProcId==7 {job_alias}
GET /jobs?limit=1000
GET /jobs?states=running&limit=1000
GET /jobs?search=nowhere
GET /job-lines
GET /jobs/{array}
GET /jobs/{array}/status
GET /jobs/{array}/why
GET /jobs/{array}/tasks?limit=1000
GET /jobs/{array}/tasks?limit=1000&states=running
GET /jobs/{array}/attempts?limit=1000
GET /jobs/{array}/output?task=0&attempt=1&stream=stdout
GET /jobs/{array}/output/size?task=0&attempt=1&stream=stdout
GET /events?for_s=0.001
GET /events/next
GET /pools
GET /nodes
GET /shares
GET /usage?by=user
GET /history
GET /guarantees
GET /drains
GET /availability
GET /holds
GET /leases
GET /peers
GET /credentials
GET /server
GET /metrics
GET /openapi.json
GET /imitated/nodes
GET /imitated/pools
GET /page/pools
GET /page/groups
GET /page/classes?pool=lab
POST /imitated/jobs
POST /imitated/clusters
POST /plans
POST /plan-sets
"""
CHANGING = """
anyq run --pool here -- true
anyq submit --pool lab -- true
anyq submit --pool lab --array 1-1000000 -- true
anyq submit list.sub
anyq edit {array} --priority -1
anyq hold {array}
anyq release {array}
anyq hold {jobs}
anyq release {jobs}
anyq cancel {jobs}
anyq retry {jobs}
anyq drain {nodes}
anyq drain --undo {nodes}
anyq token agent.pyz --pool lab
anyq server reload
sbatch job.sh
scontrol hold {job_alias}
condor_submit job.sub
condor_submit_dag job.dag
POST /jobs
POST /job-batches
POST /checks
PATCH /jobs/{job}
POST /jobs/{job}/actions/hold
POST /job-actions
POST /imitated/actions
POST /holds
DELETE /holds/1
POST /drains
POST /invitations
POST /peers/invitations
PUT /switchboards/0123456789abcdef0123456789abcdef
POST /server/backups/7
GET /server/backups/7
DELETE /server/backups/7
POST /server/reload
condor_hold {job_alias}
condor_release {job_alias}
condor_rm {job_alias}
anyq cancel {array}
scancel --me --state=pending
"""

# Those whose status is 1 by rights: no room is free.
MAY_FAIL = ("anyq plan --pool lab --nodes",)

EXCUSED = {
    "it runs until it is stopped": ["anyq web", "anyq agent"],
    "it waits for a job in each pool, and these nodes end none": ["anyq check"],
    "it runs only within a task": ["srun"],
    "the suite separate_jobs times a stop and a start": ["POST /server/stop"],
    "it needs a batch pool or a cloud": [
        *("anyq login", "GET /pools/{pool}/login", "POST /server/residence", "POST /leases", "GET /leases/{lease}"),
        *("POST /leases/{lease}/renew", "DELETE /leases/{lease}"),
    ],
    "it needs a second server": ["POST /peers/leases", "POST /peers/recalls"],
    "it needs a shared server": ["POST /tokens", "GET /tokens", "DELETE /tokens/{token}"],
    "it needs a ticket, token or proxy": ["PUT /credentials/{kind}"],
}


def bodies(names):
    """By request, for those that have one."""
    jobs = [{"job": int(each)} for each in names["jobs"].split()]
    return {
        **dict.fromkeys(("POST /jobs", "POST /plans"), SPEC),
        **{f"POST /{each}": {} for each in ("imitated/jobs", "imitated/clusters")},
        "POST /checks": HERE,
        "POST /job-batches": {"job": SPEC, "commands": [["echo", str(each)] for each in range(1000)]},
        "POST /job-actions": {"verb": "hold", "targets": jobs},
        "PATCH /jobs/{job}": {"priority": 1},
        "POST /imitated/actions": {"verb": "release", "targets": [{"id": names["job_alias"]}]},
        "POST /plan-sets": {"jobs": [{"job": SPEC, "copies": 1000}]},
        "POST /holds": {"jobs": [{"job": HERE}]},
        "POST /drains": {"nodes": ["node0"]},
        "POST /invitations": {"pool": "lab"},
        "POST /peers/invitations": {"peer": "other"},
    }
