"""A script sees the same under anyq as under a real Grid Engine."""

import re

from tests import testbed
from tests.system.user import LOCAL, User

SAME = "JOB_NAME REQUEST NSLOTS NHOSTS NQUEUES PE RESTARTED ENVIRONMENT SGE_ACCOUNT SGE_TASK_ID SGE_TASK_FIRST"
SAME += " SGE_TASK_LAST SGE_TASK_STEPSIZE SGE_O_HOME SGE_O_WORKDIR SGE_CWD_PATH HOME PWD PATH MINE OTHER SET"
BODY = f"""
for name in {SAME}; do echo "$name=$(printenv $name)"; done
test -d "$TMPDIR" && test "$TMPDIR" != /tmp && echo own scratch
test -z "$PE_HOSTFILE" || cut -d' ' -f2,4 "$PE_HOSTFILE"
echo "id $JOB_ID" >&2
"""
SCRIPTS = {
    "plain": "#!/bin/sh\n#$ -cwd\n #$ -N indented\n" + BODY,
    "array": f"#$-t 2-7:4 -pe smp 2 -wd {{work}}/logs -v MINE,SET='a b'\n#$ -e e.$JOB_NAME.$TASK_ID{BODY}#$ -N late#\n",
    "joined": "#!/bin/sh\n#$ -cwd -j y -o logs -S /bin/bash\necho ${BASH:+bash}" + BODY,
    "appended": "#!/bin/sh\n#$ -cwd -o old -e /dev/null\necho new\n",
}


def test_files_and_variables_agree(gridengine):
    with testbed.shared_folder() as folder:
        anyq = User(folder, LOCAL, [gridengine])
        anyq.env |= {"MINE": "1", "OTHER": "2"}
        anyq.mkdir(anyq.work / "logs")
        for name, text in SCRIPTS.items():
            anyq.write(name, text.replace("{work}", str(anyq.work)))

        def outcome(run):
            gridengine.run("sh", "-c", "echo old > old", cwd=anyq.work)
            run()
            found = {}
            for path in [path for path in anyq.work.rglob("*") if path.is_file() and path.name not in SCRIPTS]:
                name = re.sub(r"\.([oe])\d+", r".\1ID", str(path.relative_to(anyq.work)))
                found[name] = re.sub(r"(?m)^id \d+$", "id ID", path.read_text())
                path.unlink()
            return found

        def natively():
            code = f"for name in {' '.join(SCRIPTS)}; do qsub -sync y $name & done; wait"
            gridengine.run("sh", "-c", code, cwd=anyq.work, env=anyq.env)

        try:
            real, ours = outcome(natively), outcome(lambda: anyq.finish(*map(anyq.submit, SCRIPTS)))
        finally:
            anyq.leave()
    assert ours == real
    assert len(real) == 8 and "SGE_TASK_ID=6\n" in real["logs/late.oID.6"] and real["old"] == "old\nnew\n"
