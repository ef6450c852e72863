"""Workloads, timing, agreement with the baseline, result files and charts."""
