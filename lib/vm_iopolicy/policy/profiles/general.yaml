# For most guests. It uses direct I/O and the default share, and passes discards to the storage.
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
