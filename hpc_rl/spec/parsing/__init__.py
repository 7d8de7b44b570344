"""Turning YAML text and overrides into plain values that remember where they were typed."""
