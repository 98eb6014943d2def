"""From what a cloud lists, to the calls that make its VMs what the records say.

Nothing here remembers an order: each listing is compared with the records afresh, so a crash at any step loses none.
A listing may be out of date for a while after a call, and until then a VM's absence proves nothing.
"""

from collections.abc import Collection

from anyq.core import crews, forwarding, leases, quota
from anyq.core.model import Attempt, Fate, Job
from anyq.core.state import Pool, State
from anyq.core.vms import Action, Answer, Condition, Lag, Sighting, Step, Track

MIN_SAVES = 3  # That must fail before a VM is stopped with only its disk, since somebody is waiting.
MAX_BACKOFF_S = 300


def surveyed(
    state: State,
    pool: Pool,
    listing: list[Sighting],
    over: Collection[int],
    lag: Lag,
    asked_at: float,
    now: float,
) -> list[Step]:
    """Return the calls to make once this is committed. `over` has the jobs that are known to need no VM any more."""
    if pool.problem is not None:
        _reopen(state, pool)
    pool.problem, state.clouds_at = None, 0
    by_job: dict[int, list[Sighting]] = {}
    for each in listing:
        if each.job is not None:
            by_job.setdefault(each.job, []).append(each)
    steps: list[Step | None] = []
    claimed = set()
    for job in [each for each in pool.pilots.values() if each.active or each.id in by_job or _may_exist(each)]:
        if job.is_finished:
            continue
        own = by_job.pop(job.id, [])
        found = next((each for each in own if each.id == job.vm.native_id), None)
        if job.vm.native_id is None:
            found = next((vm for vm in own if vm.condition is not Condition.GONE and not vm.lacked_room), None)
        track = quota.track_of(pool, job.id, now)
        if not track.is_busy and track.answered_at <= asked_at:
            twin = next((each for each in own if each is not found and each.condition is not Condition.GONE), None)
            if twin and twin.lacked_room and not found:  # It counts against the quota, so it goes before another try.
                steps.append(Step(Action.DELETE, job.id, twin.id))
                continue
            step = _Case(state, pool, job, found, lag, now).step()
            if twin and found and job.vm.native_id and not step:  # A call was repeated, and took effect twice.
                step = Step(Action.DELETE, job.id, twin.id)
            steps.append(step)
        if found and job.active:
            claimed.add(found.id)
    for number, own in by_job.items():
        stray = next((each for each in own if each.condition is not Condition.GONE), None)
        if stray and number in over and not quota.track_of(pool, number, now).is_busy:
            steps.append(Step(Action.DELETE, number, stray.id))
    pool.tracks = {number: each for number, each in pool.tracks.items() if number in pool.pilots or number in by_job}
    quota.set_outside(state, pool, [each for each in listing if each.holds_cores and each.id not in claimed], now)
    return [step for step in steps if step and _take(pool.tracks[step.job], step, lag, now)]


def end_pause(state: State, pool: Pool, now: float) -> None:
    if 0 < pool.paused_until <= now:
        pool.paused_until = 0
        _reopen(state, pool)


def _reopen(state: State, pool: Pool) -> None:
    """Passes skip a cloud that is paused or does not answer, and must be told when to look at it again."""
    if agent := quota.node_of(state, pool):
        state.nodes.stir(agent.node.row)


def _may_exist(job: Job) -> bool:
    return job.vm.asked_at is not None or job.vm.is_doomed


def _take(track: Track, step: Step, lag: Lag, now: float) -> bool:
    """A call is repeated only when its effect is overdue, and less and less often."""
    if step.action is not track.action:
        track.action, track.tries = step.action, 0
    pause_s = max(lag.settle_s * track.was_taken, min(MAX_BACKOFF_S, 2 ** (track.tries - 1)))
    if track.tries and now < track.answered_at + pause_s:
        return False
    track.is_busy = True
    return True


class _Case:
    def __init__(self, state: State, pool: Pool, job: Job, found: Sighting | None, lag: Lag, now: float) -> None:
        self.state, self.pool, self.job, self.vm, self.found, self.now = state, pool, job, job.vm, found, now
        self.attempt, self.track = quota.attempt_of(state, job), pool.tracks[job.id]
        self.track.missing_since = None if found else self.track.missing_since or now
        self.lag, self.is_settled = lag, now >= self.track.changed_at + lag.settle_s
        self.missing_s = now - (self.track.missing_since or now)  # Since the last call that might have made it.

    def step(self) -> Step | None:
        vm, found = self.vm, self.found
        if vm.native_id is None and self.attempt and not vm.is_doomed:
            if vm.asked_at is None:
                vm.asked_at, self.track.is_unmade = self.now, True
                self.state.outbox.jobs[self.job.id] = self.job
            elif found is None and not self.track.is_unmade and self.missing_s < self.lag.recreate_s:
                return None
            return self._step(Action.CREATE)
        if found and found.lacked_room and not vm.has_run and not vm.is_doomed:
            self._wait_for_room(found)
            return None
        if found is None or found.condition is Condition.GONE:
            self._absent()
            return None
        if vm.native_id is None:
            vm.native_id = found.id
            self.state.outbox.jobs[self.job.id] = self.job
        if vm.is_doomed:
            return self._step(Action.DELETE)
        if self.attempt is None:  # If it runs, somebody else has started it.
            return self._halt() if found.condition is Condition.RUNNING else None
        if found.condition is Condition.RUNNING:
            return self._running(found)
        return None if found.condition is Condition.CHANGING else self._not_running(found, self.attempt)

    def _step(self, action: Action) -> Step:
        terms = (leases.kind_of(self.state, self.job), leases.ends_at(self.job)) if self.job.is_lease else None
        return Step(action, self.job.id, self.vm.native_id or "", terms)

    def _wait_for_room(self, found: Sighting) -> None:
        """As if the cloud had said at once that it is full. A lease gets a new VM at its next turn."""
        job, vm = self.job, self.vm
        if job.is_lease:
            vm.native_id = None
            vm.asked_at = None
            vm.launch += 1
            self.track.action = None
            self.state.outbox.jobs[job.id] = job
        if self.attempt:
            why = f"the cloud had no room for it: {found.reason}"
            _not_started(self.state, self.pool, job, self.attempt, Answer.FULL, why, self.now)

    def _absent(self) -> None:
        state, job, vm = self.state, self.job, self.vm
        was_deleted = vm.is_doomed and self.track.action is Action.DELETE and self.track.was_taken
        is_unmade = vm.asked_at is None or self.track.is_unmade
        is_gone = is_unmade or self.found is not None or was_deleted or self.missing_s >= self.lag.settle_s
        if not is_gone or (vm.native_id is None and not vm.is_doomed):
            return
        if not vm.is_doomed:
            fate = Fate.PREEMPTED if job.is_lease else crews.fate_of(state, job, self.now)
            why = self.found.reason if self.found else ""
            leases.doom(state, job, fate, "its VM is no longer in the cloud" + f" ({why})" * bool(why), self.now)
        if self.attempt and not job.is_lease:
            crews.ended(state, self.pool, job, self.attempt, self.now)
        if self.attempt:
            quota.close(state, self.pool, job, self.attempt, self.now)
        leases.finish(state, job, self.now)

    def _running(self, found: Sighting) -> Step | None:
        state, job, vm = self.state, self.job, self.vm
        if not vm.is_up or vm.address != found.address:
            if not vm.is_up:
                self.pool.setbacks = 0
                quota.tell(state, job, "resumed" if vm.rest else "started", "it is running", self.now)
            vm.is_up, vm.has_run, vm.rest, vm.address = True, True, None, found.address
            state.outbox.jobs[job.id] = job
        if vm.is_leaving:
            return self._halt()
        step = self._step(Action.TELL)
        return step if step.terms != self.track.told else None

    def _halt(self) -> Step:
        track, is_late = self.track, self.now >= (self.vm.due_at or 0) + self.state.books.terms.leases.save_s / 2
        has_failed = track.action is Action.STOP or (
            track.action is Action.SAVE and track.tries >= MIN_SAVES and is_late
        )
        return self._step(Action.STOP if has_failed or self.vm.on_end == "stop" else Action.SAVE)

    def _not_running(self, found: Sighting, attempt: Attempt) -> Step | None:
        state, job, vm, now = self.state, self.job, self.vm, self.now
        is_leaving, is_broken = vm.is_leaving, found.condition is Condition.FAILED
        was_stopped = self.track.action in (Action.SAVE, Action.STOP)
        if not is_broken and not self.is_settled and not (is_leaving and was_stopped):
            return self._step(Action.RESUME) if job.is_lease and not is_leaving and not vm.is_up else None
        trouble = f"the cloud says that it has failed: {found.reason or 'it gives no reason'}" if is_broken else None
        if not job.is_lease or (is_broken and not vm.has_run):
            fate = Fate.FAILED if is_broken else crews.fate_of(state, job, now)
            leases.doom(state, job, fate, trouble or "its VM powered off", now)
            return self._step(Action.DELETE)
        if not (is_leaving or is_broken or vm.is_up):
            return self._step(Action.RESUME)
        vm.rest = "failed" if is_broken else "saved" if found.condition is Condition.SAVED else "stopped"
        trouble = trouble or (None if is_leaving else "it was shut down from inside, or in the cloud")
        leases.come_to_rest(state, self.pool, job, attempt, trouble, now)
        return None


def answered(state: State, pool: Pool, step: Step, answer: Answer, text: str, now: float) -> None:
    """`text` is a new VM's id, or the cloud's words on a call that it did not take."""
    track, job = quota.track_of(pool, step.job, now), pool.pilots.get(step.job)
    track.is_busy, track.answered_at, state.clouds_at = False, now, 0
    track.tries, track.was_taken = track.tries + (answer is not Answer.THROTTLED), answer is Answer.TAKEN
    if step.action is not Action.TELL and answer in (Answer.TAKEN, Answer.UNKNOWN):
        track.changed_at, track.missing_since, track.is_unmade = now, None, False
    if job is None or job.is_finished:
        return
    vm, attempt = job.vm, quota.attempt_of(state, job)
    is_start = step.action in (Action.CREATE, Action.RESUME) and attempt is not None and not vm.is_doomed
    if step.action is Action.TELL and answer in (Answer.TAKEN, Answer.REFUSED):
        track.told, track.action = step.terms, None
    if answer is Answer.TAKEN:
        if step.action is Action.CREATE:
            vm.native_id, track.told = text, step.terms
        job.note = job.note if vm.is_doomed or not attempt else ""
        state.outbox.jobs[job.id] = job
    elif is_start and attempt and answer in (Answer.FULL, Answer.REFUSED):
        _not_started(state, pool, job, attempt, answer, f"the cloud would not {step.action} it: {text}", now)
    elif not vm.is_doomed and answer is not Answer.THROTTLED:
        job.note = f"the cloud could not {step.action} it: {text}"
        state.outbox.jobs[job.id] = job
        if step.action is Action.SAVE and track.tries == 1:
            quota.tell(state, job, "save-failed", f"{job.note}; if that goes on, only its disk will be kept", now)


def _not_started(state: State, pool: Pool, job: Job, attempt: Attempt, answer: Answer, why: str, now: float) -> None:
    if answer is Answer.FULL:
        forwarding.set_back(pool, why, now)
    if not job.is_lease or (answer is Answer.REFUSED and not job.vm.has_run):
        leases.doom(state, job, Fate.CANCELLED if answer is Answer.FULL else Fate.FAILED, why, now)
    elif answer is Answer.REFUSED:
        leases.come_to_rest(state, pool, job, attempt, why, now)
    else:
        quota.close(state, pool, job, attempt, now)
        job.note = why
