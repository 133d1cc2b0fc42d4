# Builds, backups and reports: all of an idle disk, and a quarter of the usual share of a busy one.
version: 1
io:
  weight: 25
iothreads:
  count: 1
disks:
  "*":
    cache: none
    aio: native
    discard: unmap
