"""Copies disks to the destination and compares the copies, also while a guest writes to them.

`copier` decides what to send and to compare. It works through several `stream`s at once, each of
which talks to a `receiver` on the destination. Both ends read their disks through `disks`.
"""
