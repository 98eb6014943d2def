"""The submit commands that anyq does not act on itself, and what becomes of each. Names are in lower case."""

from __future__ import annotations

import os

from anyq.formats.body import restrict
from anyq.formats.htcondor import values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.htcondor.macros import Macros
    from anyq.spec import JobSpec

# HTCondor pools get these. They are harmless to a job that anyq has wrapped, and it is still right without them.
_PASSED_ON = """
    accounting_group_user concurrency_limits concurrency_limits_expr coresize description email_attributes image_size
    job_ad_information_attrs job_lease_duration job_machine_attrs job_max_vacate_time keep_claim_idle
    match_list_length max_job_retirement_time next_job_start_delay notification notify_user stack_size
    submit_event_notes submit_event_user_notes want_graceful_removal want_job_networking
"""
# HTCondor pools get these, and the job goes nowhere else.
_NEEDING_HTCONDOR = """
    cuda_version encrypt_execute_directory gpus_maximum_capability gpus_minimum_capability gpus_minimum_memory
    gpus_minimum_runtime primary_unix_group require_gpus scitokens_file use_oauth_services use_scitokens
    use_x509userproxy want_io_proxy x509userproxy
"""
# What these ask for is either what anyq does anyway, or nothing that a task could notice.
_WITHOUT_EFFECT = """
    copy_to_spool getenv log_xml max_idle materialize_max_idle run_as_owner skip_filechecks transfer_error
    transfer_input transfer_output transfer_container docker_override_entrypoint
"""
_NOT_HONOURED = {
    "dagman_log ulog_execute_attrs": "anyq writes only the event log that `log` names, with no attributes",
    """on_exit_hold on_exit_hold_reason on_exit_hold_subcode on_exit_remove periodic_hold periodic_hold_reason
    periodic_hold_subcode periodic_release periodic_remove periodic_vacate retry_until leave_in_queue
    """: "anyq evaluates no policy expressions, but has time limits and max_retries",
    "success_exit_code checkpoint_exit_code": "only exit status 0 counts as success",
    """retry_request_memory retry_request_memory_increase retry_request_memory_max retry_request_disk
    """: "a retry asks for the same as the first attempt",
    "kill_sig kill_sig_timeout hold_kill_sig remove_kill_sig": "a task is ended with SIGTERM, then SIGKILL",
    """transfer_checkpoint_files checkpoint_destination erase_output_and_error_on_restart
    """: "a task that is run again starts afresh",
    """encrypt_input_files encrypt_output_files dont_encrypt_input_files dont_encrypt_output_files transfer_plugins
    max_transfer_input_mb max_transfer_output_mb skip_if_dataflow manifest manifest_dir public_input_files
    """: "anyq copies files itself",
    "deferral_window deferral_prep_time": "a task starts at any time after deferral_time",
    "container_target_dir": "the task's folder has the same path inside its container as outside",
    "container_service_names": "a container uses its node's network, so its ports are the node's",
    "docker_pull_policy docker_send_credentials": "the node's runtime fetches images by its own settings",
    "mount_under_scratch": "a container has its own /tmp",
    "batch_queue batch_project batch_runtime batch_extra_submit_args": "it belongs to the grid universe",
}
_REFUSED = {
    "grid_resource": "anyq chooses a pool itself",
    "cron_minute cron_hour cron_day_of_month cron_month cron_day_of_week": "anyq runs no jobs on a timetable",
    "output_destination output_directory": "use transfer_output_remaps to say where output goes",
    "noop_job": "anyq would run the job",
}

PASSED_ON = frozenset(_PASSED_ON.split())
NEEDING_HTCONDOR = frozenset(_NEEDING_HTCONDOR.split())
NOT_HONOURED = {name: remark for names, remark in _NOT_HONOURED.items() for name in names.split()}
REFUSED = {name: remark for names, remark in _REFUSED.items() for name in names.split()}
WITHOUT_EFFECT = frozenset((*_WITHOUT_EFFECT.split(), "stream_input", "stream_output", "stream_error"))


def sort_commands(macros: Macros, job: JobSpec) -> None:
    """Pass on, name or refuse each such command that is defined now."""
    for key in list(macros.table):
        if key in PASSED_ON or key in NEEDING_HTCONDOR:
            _pass_on(key, macros, job)
        elif key in NOT_HONOURED:
            macros.used.add(key)
            if macros.get(str, key):
                macros.note(f"{key} is not honoured: {NOT_HONOURED[key]}")
        elif key in REFUSED:
            macros.get(lambda text, key=key: _refuse(key, text), key)  # type: ignore[misc]
        elif key in WITHOUT_EFFECT:
            macros.used.add(key)


def _refuse(key: str, text: str) -> None:
    if key != "noop_job" or values.boolean(text):
        raise ValueError(f"anyq does not take this command: {REFUSED[key]}")


def _pass_on(key: str, macros: Macros, job: JobSpec) -> None:
    text = macros.get(lambda text: " ".join(values.filled(text).replace("\0alias\0", "$(Cluster)").split()), key)
    if not text or text.lower() in ("false", "never"):
        return
    if "\0" in text:
        macros.note(f"{key} is not honoured, since it has a formatted $(Cluster) in it")
        return
    if key in ("x509userproxy", "scitokens_file"):
        text = os.path.join(macros.submission.cwd, text)
    lines = job.setdefault("native", {}).setdefault("htcondor", [])
    earlier = next((line for line in lines if line.startswith(f"{key} = ")), None)
    if earlier is None:
        lines.append(f"{key} = {text}")
    elif earlier != f"{key} = {text}":
        macros.note(f"{key} is one for the whole job, so its first value stands")
        return
    if key in NEEDING_HTCONDOR:
        restrict(job, "htcondor", f"it uses {key}")
        macros.note(f"{key} needs HTCondor, so the job goes only to HTCondor pools")
    else:
        macros.note(f"{key} applies only on HTCondor pools")
