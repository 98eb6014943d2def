"""Reading long item lists."""

import tempfile
from pathlib import Path

from anyq.formats import read_job
from benchmarks.harness import compare, in_turns, seconds

ROWS = (10_000, 100_000)


def submit_file(rows):
    items = "".join(f"{n} sample-{n}\n" for n in range(rows))
    return f"executable = /bin/echo\narguments = $(a) $(b)\noutput = out.$(a)\nqueue a,b from (\n{items})\n"


def glite(rows):
    items = ",\n".join(f'"sample-{n}"' for n in range(rows))
    streams = 'StdOutput = "out._PARAM_"; OutputSandbox = {"out._PARAM_", "result"};'
    return f'Executable = "/bin/echo"; Arguments = "-i _PARAM_"; {streams}\nParameters = {{{items}}};\n'


def dirac(rows):
    items = ",\n".join(f"sample-{n}" for n in range(rows))
    return f'Executable = "/bin/echo"; Arguments = "%s %(In)s %n"; Parameters = {rows}; Parameters.In = {{{items}}};\n'


def collection(rows):
    nodes = ",\n".join(f'[Executable = "/bin/echo"; Arguments = "{n}"]' for n in range(rows))
    return f'Type = "collection";\nNodes = {{{nodes}}};\n'


def readers(rounds):
    """seconds to read a file"""
    cases = {"queue from": submit_file, "gLite Parameters": glite, "DIRAC Parameters": dirac, "collection": collection}
    with tempfile.TemporaryDirectory() as folder:
        for name, write in cases.items():
            contenders = {}
            for rows in ROWS:
                Path(folder, str(rows)).write_text(write(rows))
                contenders[f"{name}, {rows:,} rows"] = lambda rows=rows: seconds(
                    read_job, str(rows), [], {}, folder, {}
                )
            few, many = in_turns(contenders, rounds).values()
            compare("time for each row, long list over short", many / few * ROWS[0] / ROWS[1], "about 1")
