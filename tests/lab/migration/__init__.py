"""Tests of two-tier volumes and of migration between hosts."""
