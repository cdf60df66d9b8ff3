"""Runs wigwag-bench against every installed peer, and writes JSON, tables and a plot."""
