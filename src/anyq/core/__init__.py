"""The scheduler's decisions. Events and the time go in, changes and orders come out; there is no I/O and no clock.

state       everything that is known, and the outbox
tasks       the life of jobs, tasks and attempts
control     what users do to jobs
lanes       work on agents
forwarding  work on batch pools
pilots      the life of pilots
provision   how many to ask for
budget      core-hours spent and promised
health      nodes that fail everything
schedule    the pass that gives waiting tasks to capacity
"""
