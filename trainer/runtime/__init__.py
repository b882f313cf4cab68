"""Ranks, devices, signals and deadlines."""
