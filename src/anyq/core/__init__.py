"""The scheduler's decisions. Events and the time go in, changes and orders come out; there is no I/O and no clock.

state       everything that is known, and the outbox
tasks       the life of jobs, tasks and attempts
control     what users do to jobs
lanes       work on agents
forwarding  work on batch pools
schedule    the pass that gives waiting tasks to capacity
"""
