group: acme
disks:
  vda:
    limit: {iops: 5000}
