"""The compiled policy, as hooks read it. Nothing here imports a third-party module."""
