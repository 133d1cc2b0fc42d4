# Windows guests often have SATA or IDE disks, which cannot use an iothread. With aio threads,
# a throttled disk of that kind does not block QEMU's main loop.
version: 1
io:
  weight: 100
iothreads:
  count: 1
disks:
  "*":
    cache: none
    aio: threads
    discard: unmap
