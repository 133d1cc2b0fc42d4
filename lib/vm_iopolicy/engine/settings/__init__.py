"""What each kind of setting requires of the host."""
