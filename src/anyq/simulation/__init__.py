"""The core on a virtual clock. Only the world is imitated here: every decision is the core's."""
