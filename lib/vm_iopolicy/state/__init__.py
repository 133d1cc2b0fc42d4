"""Small records in the state directory, such as the pause and the inhibited domains."""
