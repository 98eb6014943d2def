"""The report of a simulation: one HTML file that runs no script and loads nothing."""

from anyq.simulation.report.page import render

__all__ = ["render"]
