"""Keeps what each guest and datastore did, for `vm-iopolicy history` and `capacity`.

`recorder` runs in the service. It turns samples into `figures`, and `writer` adds those to the
SQLite file that `database` describes. `query` reads that file, and `report` explains it.
"""
