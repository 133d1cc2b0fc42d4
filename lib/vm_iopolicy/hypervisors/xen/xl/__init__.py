"""Reads and edits xl's config files, and runs xl."""
