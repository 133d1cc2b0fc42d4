# Settings for this host. Every key is optional, and vm-iopolicy(5) describes them all.

# With auto, a policy file is applied when you save it.
# With manual, edited files wait for `vm-iopolicy apply`.
#apply: auto

# With auto, the service enforces weights on network storage and uncalibrated disks with caps.
# With off, it never caps a guest for that.
#steering: auto

# With false, the service does not record what `vm-iopolicy history` shows.
#history: true

# With ignore, there is no warning about a policy file or a device's name that matches nothing.
#unmatched: warn

# The CPUs on which `cpus: auto` may place iothreads.
#io_cpus: 0-3

# The controller that enforces weights on each physical disk: auto, iocost, bfq, dm-band, throttle.
# With off, the disk's scheduler and controller are never changed.
#disks:
#  /dev/disk/by-id/nvme-EXAMPLE:
#    controller: auto

# Storage that guests compete for, such as an NFS server, an RBD pool or a RAID 5 array.
# It is found without an entry. An entry merges several, or states a latency or a capacity.
#datastores:
#  san:
#    match: [/mnt/vms, "rbd:vms"]
#    controller: auto
#    latency: 30ms
#    capacity: {iops: 20000}

# The directories that contain xl configs. The auto subdirectory of each is read too.
# With [], no config is read or edited.
#xen:
#  configs: [/etc/xen]

# The address at which this host receives the disks and memory of migrating guests.
# The default is the address at which ssh reached this host.
#migration:
#  address: 192.0.2.10
