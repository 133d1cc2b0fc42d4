"""Disks, cgroups, hugepages, CPUs and threads. Knows no policy."""
