vm-iopolicy(8)

# NAME

vm-iopolicy - per-guest disk I/O policy for virtual machine hosts

# SYNOPSIS

*vm-iopolicy* [*--config-dir* _DIR_] [*--state-dir* _DIR_] _COMMAND_ [_ARGUMENT_...]

# DESCRIPTION

*vm-iopolicy* gives each libvirt/QEMU or Xen guest the disk behaviour that its file in
_/etc/vm-iopolicy/domains.d_ describes. *vm-iopolicy*(5) describes those files.

Dropping a file is enough. The service keeps stored definitions, xl configs and
running guests in line with the files, and libvirt hooks and Xen scripts prepare
the host at each start, restore and incoming migration.
The commands below check a policy, take
the same steps at once, and show what holds.

A setting counts only when it takes effect: every change is read back, and
*status* says when the host cannot honour one.

# OPTIONS

*--config-dir* _DIR_
	Read the policy from _DIR_ in place of _/etc/vm-iopolicy_.

*--state-dir* _DIR_
	Keep state in _DIR_ in place of _/var/lib/vm-iopolicy_.

*--version*
	Print the version.

*-h*, *--help*
	Print a summary, of the program or of one command.

*--json*
	After a command that reports: print one JSON object in place of text. Its
	*version* member names the format.

# COMMANDS

*check*, *render* and *explain* need neither root nor a hypervisor. A command
that takes _DOMAIN_... acts on every domain when none is named.

*check* [_FILE_ *--as* _PATH_]
	Validate the policy files. With _FILE_, validate them as if _FILE_ were
	installed at _PATH_; *-* reads it from standard input. An error gives file,
	line, column and cause.

*render* _FILE_
	Print the libvirt domain XML or xl config in _FILE_ with the policy applied.
	*-* reads it from standard input.

*explain* _DOMAIN_ [*--uuid* _UUID_]
	Show the domain's resolved policy, and the file and line of each value. Give
	_UUID_ if a file matches the domain by that.

*plan* [_DOMAIN_...]
	Show what *apply* would change, now or at the next start. Changes nothing.

*apply* [_DOMAIN_...]
	Put the policy in force, in one transaction for each domain.

*revert* [_DOMAIN_...]
	Put back what was there before, until the next *apply*.

*revert --for-removal*
	Revert everything that can be reverted, and list what remains. Removing the
	package runs this. No guest is stopped.

*status* [_DOMAIN_...]
	Show each wanted setting beside what the kernel and the hypervisor hold:
	*enforced*, *pending*, *drifted*, *unenforceable* or *not-applicable*, with
	the reason.

*calibrate* _DISK_ [*--seconds* _N_] [*--size* _SIZE_]
	Measure each physical disk beneath _DISK_ with *fio*(1) and save its model,
	so that weights hold there. _DISK_ is a device, a kernel name such as
	*nvme0n1*, a volume group or a path. The disk must be idle.

	It writes only to scratch space of its own, a logical volume or a nameless
	file of _SIZE_ (default: 4G, or half of the free space if that is less).
	Each of the six measurements lasts _N_ seconds (default: 10).

	The model is a ceiling on everything that uses the disk, the host's own
	services included.

*hook* *qemu*|*libxl* _NAME_ _OPERATION_ _SUB-OPERATION_ _EXTRA_
	What the installed libvirt hooks call, with the domain's XML on standard
	input.

*hook* *xen* *block*|*vif* _COMMAND_
	What the installed Xen scripts call, in the environment that *xl* gave them.

*service*
	What _vm-iopolicy.service_ runs. It follows the policy files, libvirt's
	events and xenstore, adopts Xen's disk threads, and repairs drift.
	Read its log with *journalctl -u vm-iopolicy*.

# EXIT STATUS

*0*
	Done. For *status*: nothing has drifted or is unenforceable, though settings
	may be pending.

*1*
	The input is invalid, or the request was refused. Nothing was changed.

*2*
	The command line is wrong.

*3*
	*status* found a setting that has drifted or is unenforceable.

*4*
	A change failed and was rolled back.

*5*
	A change failed and could not be rolled back. It needs the administrator.

*hook* follows its caller's rules: a status other than 0 refuses the operation.

# FILES

_/etc/vm-iopolicy/host.yaml_
	This host's disks, CPUs and habits. Optional; there is one to copy in
	_/usr/share/doc/vm-iopolicy/examples/_.

_/etc/vm-iopolicy/domains.d/_
	One policy in each file.

_/etc/vm-iopolicy/profiles.d/_
	Reusable settings. A file here overrides the shipped profile of that name.

_/etc/vm-iopolicy/groups.d/_
	Tenants: one weight for several domains together.

_/etc/vm-iopolicy/rules.d/_
	JSON Schemas that every resolved policy must satisfy.

_/etc/libvirt/hooks/qemu.d/vm-iopolicy_, _/etc/libvirt/hooks/libxl.d/vm-iopolicy_
	libvirt's hooks. They run beside any other hook.

_/etc/xen/scripts/vif-post.d/vm-iopolicy.hook_
	Runs in Xen's stock vif scripts.

_/etc/xen/scripts/block-iopolicy_, _/etc/xen/scripts/vif-iopolicy_
	Optional scripts to name in an xl config: for a guest with no network
	interface, and for Open vSwitch.

_/var/lib/vm-iopolicy/_
	Undo records, the last valid policy and, in _models/_, what *calibrate*
	measured. Purging the package removes it.

_/usr/share/vm-iopolicy/schema/_
	JSON Schemas of the policy files, for editors.

_/usr/share/doc/vm-iopolicy/_
	Guides and examples.

# EXAMPLES

Give the guest db1 four times the default share of the disks of the volume group
vg0:

```
vm-iopolicy calibrate vg0
echo 'io: {weight: 400}' >/etc/vm-iopolicy/domains.d/db1.yaml
vm-iopolicy apply db1
vm-iopolicy status db1
```

# SEE ALSO

*vm-iopolicy*(5), *virsh*(1), *xl*(1), *fio*(1), *systemd.resource-control*(5)
