"""Clouds and hypervisors, each behind the one interface in `cloud`."""
