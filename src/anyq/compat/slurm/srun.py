"""`srun` is part of the agent, so that a task has it on any node."""

from anyq.agent.srun import main

__all__ = ["main"]
