"""A JSDL 1.0 document, with a POSIX or an HPC Profile application, as a job."""

from __future__ import annotations

import os
import re
import shutil

from anyq.formats.described import add_tasks, capture, local_path, new_job
from anyq.formats.jsdl.resources import read_needs
from anyq.formats.jsdl.tree import Element, parse
from anyq.formats.submission import shown
from anyq.formats.templates import literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec, Staging

_REMARKS = ("description", "jobannotation", "applicationversion", "filesystemtype", "deleteontermination")
_REFUSED = {
    "spmdapplication": "anyq starts one process; use a POSIXApplication whose script calls the launcher",
    "sweep": "anyq reads no parameter sweeps; use --array",
}


def read_jsdl(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    job = new_job("jsdl", name, args, submission)
    definition = parse(name, text, submission)
    for element in definition.below():
        if element.name.lower() in _REFUSED:
            raise element.error(_REFUSED[element.name.lower()])
    description = definition.one("JobDescription")
    application = description and description.one("Application")
    if not description or not application:
        raise definition.error("there is no JobDescription with an Application, so there is nothing to run")
    if identification := description.one("JobIdentification"):
        job["name"] = identification.text_of("JobName") or job["name"]
        if projects := [project.text for project in identification.all("JobProject") if project.text]:
            job["account"] = projects[0]
    absent = Element("Resources", {}, application.where, submission)
    program = application.one("POSIXApplication", "HPCProfileApplication") or absent
    resources = description.one("Resources") or absent
    launch = _Launch(job, description.all("DataStaging"), resources, submission)
    task = read_needs(resources, program), launch.command(application, program)
    add_tasks(job, [task], definition.where, submission)
    for element in definition.unread():
        if element.key not in _REMARKS:
            element.note("is not honoured: anyq does not read it")
    return job


class _Launch:
    def __init__(self, job: JobSpec, stagings: list[Element], resources: Element, submission: Submission) -> None:
        self._job, self._submission = job, submission
        self._is_staged = bool(stagings)
        self._mounts = {"HOME": submission.environ.get("HOME", submission.cwd), "ROOT": "/", "TMP": "/tmp"}
        for system in resources.all("FileSystem"):
            if mount := system.text_of("MountPoint"):
                self._mounts[system.attributes.get("name", "")] = mount
        self._sources: dict[str, str] = {}  # Both by the file's name in the scratch folder.
        self._targets: dict[str, str] = {}
        self._appended: dict[str, Element] = {}
        for staging in stagings:
            self._read_staging(staging)

    def command(self, application: Element, program: Element) -> Command:
        command: Command = {"cwd": literal(self._folder(program))}
        staging: Staging = {}
        command["argv"] = [literal(self._program(application, program, staging)), *self._arguments(program)]
        if variables := {self._variable(each): literal(self._path(each)) for each in program.all("Environment")}:
            command["env"] = variables
        if (user := program.one("UserName")) and user.text != self._submission.user():
            raise user.error("a job runs as the user who submits it")
        stdin, stdout, stderr = (
            os.path.normpath(self._path(each)) if each and each.text else ""
            for each in map(program.one, ("Input", "Output", "Error"))
        )
        if stdin:
            command["stdin"] = literal(self._sources.get(stdin, stdin))
        # Streams are written straight to where they would be staged, so that they can be followed.
        command["stdout"] = literal(self._targets.get(stdout, stdout)) or "{logs}/{task}.out"
        command["stderr"] = literal(self._targets.get(stderr, stderr)) or "{logs}/{task}.err"
        for name, element in self._appended.items():
            if name not in (stdout, stderr):
                raise element.error("anyq appends only the Output and Error streams to their targets")
            command["append"] = True
        if self._is_staged:
            files = {literal(name): literal(to) for name, to in self._targets.items() if name not in (stdout, stderr)}
            landings = {literal(source): literal(name) for name, source in self._sources.items()}
            command["staging"] = staging | {"inputs": list(landings), "landings": landings}
            command["staging"] |= {"outputs": list(files), "remaps": files}
        return command

    def _read_staging(self, staging: Element) -> None:
        name = os.path.normpath(staging.text_of("FileName"))
        if name == "." or os.path.isabs(name) or name.split("/")[0] == "..":
            raise staging.error("its FileName must be a relative path inside the job's folder")
        if system := staging.one("FilesystemName"):
            self._mounts[system.text] = ""
            system.note("is taken to mean the task's scratch folder, where anyq stages all files")
        creation = staging.text_of("CreationFlag").lower() or "overwrite"
        if creation not in ("overwrite", "dontoverwrite", "append"):
            raise staging.error(f"the CreationFlag {shown(creation)} is none of overwrite, dontOverwrite and append")
        if source := self._uri(staging, "Source"):
            if not os.path.exists(source):
                raise staging.error(f"there is no file {shown(source)}")
            if name in self._sources or source in self._sources.values():
                raise staging.error("anyq stages each file in once, under a name of its own")
            self._sources[name] = source
        if target := self._uri(staging, "Target"):
            target = os.path.join(target, os.path.basename(name)) if os.path.isdir(target) else target
            if self._targets.setdefault(name, target) != target:
                raise staging.error("anyq stages a file out to one place")
            if creation == "dontoverwrite" and os.path.exists(target):
                raise staging.error(f"{shown(target)} exists, and the CreationFlag forbids overwriting it")
            if creation == "append":
                self._appended[name] = staging

    def _uri(self, staging: Element, side: str) -> str | None:
        element = staging.one(side)
        if element is None:
            return None
        if not (uri := element.text_of("URI")):
            raise element.error("it has no URI")
        try:
            return self._submission.absolute(local_path(uri))
        except ValueError as error:
            raise element.error(str(error)) from None

    def _folder(self, program: Element) -> str:
        element = program.one("WorkingDirectory")
        if element and self._is_staged:
            element.note("is not honoured: a job with DataStaging runs in a scratch folder")
        return self._submission.absolute(self._path(element) if element and not self._is_staged else "")

    def _program(self, application: Element, program: Element, staging: Staging) -> str:
        element, title = program.one("Executable"), application.one("ApplicationName")
        if element is None or not element.text:
            name = title.text if title else ""
            path = self._job["environment"]["PATH"]
            found = next((each for each in (name, name.lower()) if each and shutil.which(each, path=path)), None)
            if not title or not found:
                unknown = f", and only its own site knows what {shown(name)} stands for" if name else ""
                raise (element or application).error(f"there is no Executable{unknown}; name the program")
            title.note(f"is taken as the program {shown(found)}, since there is no Executable")
            return found
        name = self._path(element)
        if source := self._sources.get(os.path.normpath(name)):
            capture(self._job, source, self._submission.cwd)
            staging["executable"] = True
            return source
        path = os.path.join(self._folder(program), name)
        if os.path.isabs(name) or not os.path.isfile(path):
            return name
        capture(self._job, path := os.path.normpath(path), self._submission.cwd)
        staging["executable"] = True
        return path

    def _arguments(self, program: Element) -> list[str]:
        words: list[str] = []
        for element in program.all("Argument"):
            is_code = bool(words) and re.fullmatch("-[a-z]*[ce]", words[-1])
            if not is_code and re.search(r"\s|^[<>|]", element.text):
                element.note(
                    f"{shown(element.text)} is ambiguous: it is one argument, and no shell splits or redirects it"
                )
            words.append(literal(self._path(element)))
        return words

    def _variable(self, element: Element) -> str:
        name = element.attributes.get("name", "")
        if not name or "=" in name:
            raise element.error(f"{shown(name)} is not the name of a variable")
        return name

    def _path(self, element: Element) -> str:
        """Its text, below the file system that it names."""
        system = element.attributes.get("filesystemname")
        if system is None:
            return element.text
        if system not in self._mounts:
            raise element.error(f"the file system {shown(system)} has no MountPoint in the Resources")
        return os.path.normpath(os.path.join(self._mounts[system], element.text.lstrip("/")))
