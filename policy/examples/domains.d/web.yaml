version: 1
match: web-*
profile: general
group: acme
disks:
  "*":
    limit: {iops: 2000, bandwidth: 100MB/s}
