# Latency first: four times the usual share, and no caching or read-ahead beneath the database's own.
version: 1
io:
  weight: 400
iothreads:
  count: 2
disks:
  "*":
    cache: none
    aio: native
    discard: unmap
    read_ahead: 0
