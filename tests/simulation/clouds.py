"""Small clouds for the simulator, which note every call."""

import json

from anyq.core.vms import Action
from anyq.simulation.cloud import Cloud
from tests.simulation.sites import Watched, jobs

FLAVOURS = '{ small = { cpus = 2, memory = "2G" }, large = { cpus = 8, memory = "32G" } }'
TWO_GROUPS = "[groups.a]\nallocation = { cpus = 2 }\n[groups.b]\nallocation = { cpus = 2 }\n"


def cloud(name="cloud", prices=None, **settings):
    settings = {"kind": "libvirt", "image": "base", "idle_timeout": 60, **settings}
    if prices:
        settings.setdefault("budget", "unlimited")
    text = f"[pools.{name}]\nflavours = {FLAVOURS}\nsimulate = {{ queue_delay = 30 }}\n"
    text += "prices = {{ small = {}, large = {} }}\n".format(*prices) if prices else ""
    return text + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


def leases(count=1, at=0, group="a", **fields):
    return jobs(count, at, group=group, user=group, is_lease=True, **{"cpus": 2, **fields})


class Noting(Cloud):
    def take(self, step):
        super().take(step)
        site = self.world
        flavour = self.machines[step.job].flavour.name if step.job in self.machines else None
        site.calls.append((self.clock.now - site.zero, step, self.name, flavour))
        site.most_vms = max(site.most_vms, sum(each.sighting().holds_cores for each in self.machines.values()))


class Site(Watched):
    """Leases are numbered as they are asked for, with agents' VMs."""

    cloud_class = Noting

    def __init__(self, text, *batches, seed=0):
        super().__init__(text + '[leases]\nhook = ["true"]\n' * ("[leases]" not in text), *batches, seed=seed)
        self.calls, self.most_vms, self.news = [], 0, []

    def at(self, moment, action):
        def act():
            action()
            self.wake()

        self.clock.at(self.zero + moment, act)

    def commit(self, outbox):
        for job in [each for each in outbox.jobs.values() if each.is_lease]:
            self.news += [(each.at - self.zero, -job.id, each.event) for each in job.vm.untold]
            job.vm.untold = []
        return super().commit(outbox)

    def times(self, action, number=None):
        return [at for at, step, *_ in self.calls if step.action is action and number in (None, -step.job)]

    def created(self):
        return [(pool, flavour) for _, step, pool, flavour in self.calls if step.action is Action.CREATE]

    def events(self, number):
        return [event for _, lease, event in self.news if lease == number]

    def told(self, number):
        """What its guest could read."""
        found = [step.terms for _, step, *_ in self.calls if -step.job == number and step.action in _TELLING]
        return [(kind, ends_at and ends_at - self.zero) for kind, ends_at in found]

    def play(self):
        self.result = self.run()
        assert not any(each.machines for each in self.clouds.values()), "a VM is left"
        assert not self.state.books.claims
        return self


_TELLING = (Action.CREATE, Action.TELL)


def played(text, *batches):
    site = Site(text, *batches).play()
    assert not site.result.never_ran and not site.result.never_finished, site.result
    return site
