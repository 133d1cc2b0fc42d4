"""Works out what a policy's settings require of the host. `requirement` defines the result.

`weights`, `minimums`, `shared_limits`, `io_class` and `hugepage_pools` each handle one kind of
setting. The other modules find the storage beneath a guest and the controller that shares it: start
at `guest_storage`.
"""
