# This host's disks, CPUs and habits. Every key is optional: see vm-iopolicy(5).

# With manual, edited files wait for `vm-iopolicy apply`.
#apply: auto

# Where `cpus: auto` may put iothreads.
#io_cpus: 0-3

#disks:
#  /dev/disk/by-id/nvme-EXAMPLE:
#    controller: auto    # iocost, bfq, or off to leave the disk's scheduler and controller alone

# The folders of xl configs, each with its auto subfolder. With [], none is read or edited.
#xen:
#  configs: [/etc/xen]

# Where migrating guests' disks and memory arrive. Default: the address at which ssh came in.
#migration:
#  address: 192.0.2.10
