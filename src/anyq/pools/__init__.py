"""Adapters for batch systems."""
