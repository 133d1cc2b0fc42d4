"""Reads and changes the host's disks, cgroups, hugepages, CPUs and threads. It knows no policy."""
