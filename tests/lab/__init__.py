"""Emulated Debian hosts with real guests. docs/lab.md is the manual."""
