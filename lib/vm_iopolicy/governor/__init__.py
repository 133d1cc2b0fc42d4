"""The governor makes the adjustments that depend on who is busy and how fast a disk is now."""
