"""The scheduler's decisions. Events and the time go in, changes and orders come out; there is no I/O and no clock.

state         everything that is known
outbox        what has been decided since the last commit
tasks         the life of jobs, tasks and attempts
attempts      an attempt's legal moves
contact       tasks that are out of contact
graph, flow   whose turn it is in a DAG, and how far it has come
control       what users do to jobs
lanes         work on agents
forwarding    work on batch pools
forward_states  its legal moves
reconcile     what follows from a wrapper's and a pool's word, in `native`'s terms
pilots        the life of pilots
provision     how many to ask for
yielding      pilots that leave for more deserving work
standings     who holds how much, backlogs aside
budget        core-hours spent and promised
vms           the records of VMs
quota         a cloud's capacity, on which VMs are tasks
leases        the terms of users' VMs
bursting      which VMs to start for waiting tasks
crews         when those go
sightings     what to ask of a cloud, given its listing
money         a cloud's budget
health        nodes that fail everything
terms, rules  a site's policy
accounts      who holds how much
usage         who has used how much
lines         whose turn it is
openings      where a task may start
havens        the nodes that guarantees would come back to; `broad_havens` at a large site
waiting       what it does when it may not
forecast      when running tasks will end
reservations  room that is held for a task
preemption    who may evict whom
drains        nodes that a person has ordered empty
prospects     what nodes will have free
trial         where tasks that are not submitted would start
holds         room that is kept for those
passes        give waiting tasks to capacity
schedule      runs those, and all else that is due
"""
