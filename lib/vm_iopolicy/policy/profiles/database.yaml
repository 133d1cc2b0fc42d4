# For databases. The guest gets four times the default share. The host does not cache or read ahead.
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
