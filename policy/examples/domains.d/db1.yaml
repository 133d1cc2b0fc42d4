# This file has no `match` key, so it applies to the domain with the same name, db1.
version: 1
profile: database
group: acme
io:
  weight: 300
disks:
  vdb:
    limit: {iops: 5000, write_bandwidth: 200MB/s}
    burst: {iops: 10000, for: 30s}
network:
  "*": {egress: 100Mbit/s, ingress: 1Gbit/s}
