"""Shares, minimums, and the QoS targets that the governor works towards."""
