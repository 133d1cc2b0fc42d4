# For builds, backups and reports. On a busy disk, the guest gets a quarter of the default share.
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
