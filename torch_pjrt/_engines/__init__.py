"""Plugins for other projects' engines."""
