# On a busy disk, all of acme's domains together get twice the share of a domain with no policy.
version: 1
io:
  weight: 200
