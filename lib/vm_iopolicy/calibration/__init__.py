"""Measures a disk's speed on scratch space, to get its cost model. Start at `procedure`."""
