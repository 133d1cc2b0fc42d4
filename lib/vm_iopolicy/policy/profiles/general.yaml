# A sound default: direct I/O, an equal share, and discards passed on.
version: 1
io:
  weight: 100
iothreads:
  count: 1
disks:
  "*":
    cache: none
    aio: native
    discard: unmap
