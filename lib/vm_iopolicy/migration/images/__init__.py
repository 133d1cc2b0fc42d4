"""An image is a file or block device of a guest: a disk, a backing image or UEFI variables.

`outgoing` lists a guest's images on the source, and chooses how each one moves. `incoming` checks
and creates them on the destination. `old_copies` deletes the source's at the end.
"""
