"""Checks the installation and advises on guests, without changing anything.

`gather` reads the host into `facts`. The `checks` turn those facts into findings, and never read
the host. `report` arranges the findings for JSON, and `text_report` formats them for people.
"""
