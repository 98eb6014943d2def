"""A cloud that accepts a VM and only then finds no room for it."""

import pytest

from anyq.core.vms import Action, Answer, Condition, Sighting
from tests.simulation.clouds import Noting, Site, cloud, leases
from tests.simulation.sites import jobs

REFUSALS = 4


@pytest.mark.parametrize("condition", [Condition.FAILED, Condition.GONE], ids=["openstack", "ec2"])
@pytest.mark.parametrize("work", [leases(run_s=600), jobs(1, run_s=600)], ids=["lease", "task"])
def test_work_runs_once_there_is_room(condition, work):
    unbuilt, refused = {}, []

    class Crowded(Noting):
        def answer(self, step):
            if step.action is Action.CREATE and len(refused) < REFUSALS:
                name = f"unbuilt{len(refused)}"
                refused.append(name)
                unbuilt[name] = Sighting(id=name, condition=condition, job=step.job, lacked_room=True)
                return Answer.TAKEN, name
            if step.action is Action.DELETE and unbuilt.pop(step.native_id, None):
                return Answer.TAKEN, ""
            return super().answer(step)

        def listing(self):
            return [*unbuilt.values(), *super().listing()]

    class CrowdedSite(Site):
        cloud_class = Crowded

    site = CrowdedSite(cloud(), work).play()
    assert (site.result.never_ran, site.result.never_finished) == ({}, {})
    assert (len(refused), len(site.created())) == (REFUSALS, 1)
    assert condition is Condition.GONE or not unbuilt
