"""Connections to annotation tools: see docs/annotation-tools.md."""
