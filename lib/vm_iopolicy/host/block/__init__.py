"""Block devices and disk images."""
