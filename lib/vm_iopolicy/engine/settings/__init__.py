"""Each module here works out what one kind of setting requires of the host."""
