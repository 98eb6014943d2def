"""What a worker is made of: its job, the script that this runs, and the setup that follows over the wire."""

import inspect
import os
import site
import sys
from types import ModuleType

import cloudpickle

from anyq.agent import dial
from anyq.agent.recipe import WAY_HOME, Json
from anyq.executor import wire, worker
from anyq.formats.templates import literal
from anyq.sdk.keywords import Options, command_spec
from anyq.spec import JobSpec

# Code objects are good only for the minor version that made them.
_CHOOSE_PYTHON = """
version=$1; shift
check='import sys; v = "%d.%d" % sys.version_info[:2]
sys.exit(v != sys.argv[1] and "%s is Python %s" % (sys.executable, v))'
for python do
    command -v "$python" >/dev/null || { found="$found; there is no $python"; continue; }
    problem=$("$python" -S -c "$check" "$version" 2>&1) && exec "$python" -u "$0"
    found="$found; $problem"
done
echo "anyq worker: it needs Python $version, as the executor has$found. Name one with python=" >&2
exit 1
"""
# The modules leave `sys.modules` again, so that a call can import the real anyq.
_SCRIPT = """
import sys, types
if __name__ == "__main__":
    sources = {sources!a}
    for name, source in sources.items():
        module = sys.modules[name] = types.ModuleType(name)
        exec(compile(source, name, "exec"), vars(module))
    modules = [sys.modules.pop(name) for name in sources]
    sys.exit(module.Worker({credentials!a}).run())
"""


def job(credentials: Json, python: str | None, options: Options) -> JobSpec:
    """For one worker. Its secret is in the script, and so on no command line and in no environment."""
    version = "{}.{}".format(*sys.version_info)
    pythons = [python] if python else [sys.executable, f"python{version}", "python3"]
    spec = command_spec(["/bin/sh"], {"name": "python-workers", **options})[0]
    spec["script"] = _SCRIPT.format(sources=_sources(dial, wire, worker), credentials=credentials)
    spec["environment"][WAY_HOME] = ""
    command = spec["parts"][0]["command"]
    command["argv"] += ["-c", literal(_CHOOSE_PYTHON), "{script}", version, *map(literal, pythons)]
    command["staging"] = {"keep_paths": True, **command.get("staging", {}), "executable": False}  # It fits any pool.
    return spec


def sized(spec: JobSpec, workers: int) -> JobSpec:
    return {**spec, "indices": [(0, workers - 1, 1)], "parts": [{**spec["parts"][0], "count": workers}]}


def setup(spec: JobSpec, options: Options, initializer: tuple[bytes, bytes] | None, idle_s: float) -> wire.Setup:
    path = [os.path.abspath(each) for each in sys.path]
    installation = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
    return wire.Setup(
        cloudpickle=_sources(cloudpickle.cloudpickle, cloudpickle),
        version=cloudpickle.__version__,
        python=sys.executable,
        path=path,
        own_path=[each for each in path if not each.startswith(installation) and not each.endswith(".zip")],
        folder=None if options.get("inputs") or options.get("fetch") else os.path.abspath(options.get("cwd") or "."),
        initializer=initializer,
        idle_s=idle_s,
        life_s=spec["parts"][0].get("request", {}).get("time_s", float("inf")) / 2,
    )


def _sources(*modules: ModuleType) -> dict[str, str]:
    return {module.__name__: inspect.getsource(module) for module in modules}
