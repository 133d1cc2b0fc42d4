"""What static settings cannot do, since it depends on who is busy and how fast a disk is now."""
