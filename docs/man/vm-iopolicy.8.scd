vm-iopolicy(8)

# NAME

vm-iopolicy - per-guest disk I/O policy for virtual machine hosts

# SYNOPSIS

*vm-iopolicy* [*--config-dir* _DIR_] [*--state-dir* _DIR_] _COMMAND_ [_ARGUMENT_...]

# DESCRIPTION

*vm-iopolicy* gives each libvirt/QEMU or Xen guest the disk settings that its file
in _/etc/vm-iopolicy/domains.d_ describes. *vm-iopolicy*(5) describes those files.

Saving a file is enough to apply it. The service updates stored definitions, xl
configs and running guests to match the files. The libvirt hooks and the Xen
scripts prepare the host at each start, restore and incoming migration. The
commands below validate a policy, apply it immediately, and show what is in effect.

Every change is read back, and *status* reports any setting that the host cannot
provide.

*volume* and *migrate* move a running guest to another host, with its local disks.

# OPTIONS

*--config-dir* _DIR_
	Read the policy from _DIR_ instead of _/etc/vm-iopolicy_.

*--state-dir* _DIR_
	Keep state in _DIR_ instead of _/var/lib/vm-iopolicy_.

*--version*
	Print the version.

*-h*, *--help*
	Print a summary of the program, or of one command.

*--json*
	Print one JSON object instead of text. Give this option after the command.
	The fields are listed in _/usr/share/doc/vm-iopolicy/json.md_.

# COMMANDS

A command that takes _DOMAIN_... acts on every domain if you name none. A _SIZE_ is
written like *512M* or *20G*, in powers of 1024. A _TIME_ is written like *30m* or *2h*.

## Working with policy files

*check*, *render* and *explain* need neither root nor a hypervisor.

*check* [_FILE_ *--as* _PATH_]
	Validate the policy files. With _FILE_, validate them as if _FILE_ were
	installed at _PATH_. If _FILE_ is *-*, read it from standard input. Each error
	gives the file, the line, the column and the cause.

*render* _FILE_
	Print the libvirt domain XML or the xl config in _FILE_, with the policy
	applied. If _FILE_ is *-*, read it from standard input.

*explain* _DOMAIN_ [*--uuid* _UUID_] [*--tag* _TAG_]...
	Show the domain's resolved policy, with the file and line that set each value.
	Give _UUID_ if a file matches the domain by its UUID. With *--tag*, use these
	tags instead of asking the hypervisor for the domain's own.

*import* [_DOMAIN_...] [*--dry-run*]
	Write a policy file for each domain that has none of its own. The settings
	come from the domain's definition or xl config, and from the running guest.
	The new files change nothing: a setting that would change something is written
	as a comment, with the reason. No existing file is replaced. *--dry-run* prints
	the files without writing them. The exit status is 1 if a domain could not be
	imported.

## Applying a policy

*plan* [_DOMAIN_...] [*--all*]
	Show what *apply* would change, now or at the next start. Change nothing. Also
	show each guest's share of each disk and datastore when all are busy. A list
	of more than ten guests' shares, or of more than ten domains, is
	summarised unless *--all* is given. The domains that would change come first.

*apply* [_DOMAIN_...]
	Apply the policy, in one transaction for each domain. Naming a domain also ends
	the warning that it has lost its policy.

*revert* [_DOMAIN_...]
	Restore the domain's original settings, and end its overrides. The domain stays
	reverted until the next *apply*.

*revert --for-removal*
	Revert everything that can be reverted, and list what remains. No guest is
	stopped. Removing the package runs this command.

*tag add* _DOMAIN_ _TAG_...
	Give a domain tags, and apply the policy files that match them. The tags are
	stored with the domain, and follow a rename, a clone and a migration.

*tag remove* _DOMAIN_ _TAG_...
	Take these tags away.

*tag set* _DOMAIN_ _TAG_...
	Replace all of the domain's tags in one step.

*tag list* [_DOMAIN_...]
	Show each domain's tags.

*override* _DOMAIN_ _KEY_*=*_VALUE_... *--for* _TIME_ [*--reason* _TEXT_]
	Give a domain settings that take precedence over its files for _TIME_. _KEY_ is
	a key of a policy file, joined with dots, such as *io.limit.iops* or
	*disks.vda.cache*, or *profile*. Setting one key inside a limit keeps the rest of that limit.
	An override that cannot be enforced is not stored. An override stays on this
	host when its guest migrates. See _/usr/share/doc/vm-iopolicy/overrides.md_.

*override* *--group* _NAME_ _KEY_*=*_VALUE_... *--for* _TIME_ [*--reason* _TEXT_]
	The same for a group's *io.weight* or *io.limit*. *--end* and *--list* take
	*--group* too.

*override* *--end* _DOMAIN_ [_KEY_...]
	End the domain's overrides now. With _KEY_, end only those keys.

*override* [*--list*] [_DOMAIN_]
	Show the overrides.

*pause* [*--for* _TIME_] [*--reason* _TEXT_]
	Stop repairing drift, refusing starts and reading edited files. No setting is
	undone, but steering stops and its caps are removed. A pause survives reboots. Commands still work during a pause.

*resume*
	End a pause, apply the edited files and repair drift.

## Observing a host

*status* [_DOMAIN_...] [*--all* | *--summary*] [*--check*]
	Compare each setting with what the kernel and the hypervisor have. Each setting
	is *enforced*, *pending*, *drifted*, *unenforceable* or *not-applicable*, and
	the reason is shown. A pause and overrides are shown first. Each datastore other
	than a plain disk is shown with its latency and, if it is steered, with each
	guest's share and cap. A report of more
	than 30 lines is reduced to what needs attention and a count of the settings,
	unless *--all* is given or domains are named. *--summary* prints one line for
	each guest. With *--check*, act
	as a monitoring plugin: print one line with a summary and performance data, and
	then the details.

*top* [_DOMAIN_...] [*--by* *guest*|*group*] [*--interval* _SECONDS_] [*--once* | *--rounds* _N_]
	Show each running guest's requests, bandwidth and latency, its actual and
	configured share of each physical disk or datastore, any cap, and how long it was
	throttled. Also show the load and latency of each disk and datastore. The
	noisiest guest comes first. No policy and no calibration are needed. _DOMAIN_
	can be a glob. *--by group* shows one line for each group.

	In a terminal, *top* uses the whole screen: *q* quits, and *j* and *k* scroll.
	Each report covers _SECONDS_, which is 2 by default. *--once* prints one report
	and *--rounds* prints _N_ reports. In JSON, each report is one line.

*history* [_DOMAIN_] [*--since* _WHEN_] [*--until* _WHEN_] [*--csv*]
	Chart a guest's past rates, latency and time held back. List the periods in
	which it was slow, who else was busy then, and the events. Without _DOMAIN_,
	chart the datastores. _WHEN_ is a time as *journalctl*(1) takes it, or a _TIME_
	before now. The default is the last hour. *--csv* prints a row for each minute
	or hour. See _/usr/share/doc/vm-iopolicy/history.md_.

*capacity* [_DATASTORE_] [*--add* _PROFILE_]...
	Show what each datastore can do, what is reserved and sold, its peak, and each
	tier's worst case. Show how many more guests with each tag can start, or with
	the tag or profile _PROFILE_. _DATASTORE_ is a name, or a path on it.

*metrics* [*--output* _FILE_] [*--timeout* _SECONDS_]
	Print the guests' I/O counters and the states of the settings, in Prometheus's
	text format. With *--output*, replace _FILE_ atomically instead. The counters
	and the settings each have a timeout of _SECONDS_, which is 25 by default. A
	part that cannot be collected is left out and marked as failed, and the exit
	status is 1.

*doctor* [_DOMAIN_...]
	Check the installation, and advise on each guest. Each finding has a stable id,
	a severity (*error*, *warning*, *advice* or *note*), the guests that it affects
	and a remedy. A check that cannot run says why. If guests ask for 1 GiB pages,
	print the kernel arguments that reserve them. *doctor* changes nothing, and
	never starts libvirtd on a Xen host. See _/usr/share/doc/vm-iopolicy/doctor.md_.

## Sharing a disk

On a calibrated local disk, the kernel enforces weights. On any other storage, the
service caps guests while that storage is congested, unless _host.yaml_ says
*steering: off*. See _/usr/share/doc/vm-iopolicy/datastores.md_.

*calibrate* _DISK_ [*--seconds* _N_] [*--size* _SIZE_] [*--online*] [*--no-trial*]
	Measure each physical disk beneath _DISK_ with *fio*(1), and save its model, so
	that weights can be enforced on it. _DISK_ is a device, a kernel name such as
	*nvme0n1*, a volume group or a path.

	The disk must be idle, unless you give *--online*. With *--online*, the other
	I/O on the disk is included in the measurement, and is slow meanwhile.

	The command writes only to its own scratch space, which is a logical volume or
	a file without a name. Its size is _SIZE_, which is 4G by default, but at most
	half of the free space. Each workload runs for _N_ seconds, 10 by default.

	Finally, unless you give *--no-trial*, the command tests the model with three
	competing jobs that only read. It prints their share error and the cost in
	throughput.

*run* *--group* _NAME_ [*--user* _USER_] *--* _COMMAND_ [_ARGUMENT_...]
	Run a command on the host as a member of a group, with that group's weight and
	limit. The exit status is that of the command, or 126 or 127 if the command
	cannot be run. See _/usr/share/doc/vm-iopolicy/qos.md_.

## Volumes and migration

A domain's two-tier disks are the logical volumes of its own volume group, which is
stored inside one logical volume of the host. See
_/usr/share/doc/vm-iopolicy/volumes.md_.

*volume create* _DOMAIN_ _NAME_ _SIZE_ [*--vg* _VG_] [*--extent-size* _SIZE_] [*--read-ahead* _SIZE_] [*--thin* _POOL_]
	Create a two-tier disk in the host's volume group _VG_, and print its path. The
	default extent size is 4M. With *--thin*, the outer volume is created in the
	thin pool _POOL_, which is created too if it does not exist.

*volume list* [_DOMAIN_]
	Show the two-tier disks, and the old copies that migrations have kept.

*volume grow* _DOMAIN_ _NAME_ [*+*]_SIZE_
	Enlarge a disk to _SIZE_, or with *+* by _SIZE_. The guest may be running.

*volume remove* _DOMAIN_ _NAME_|*--old* [*--yes*]
	Delete a disk and its data. With *--old*, delete the copies that
	*migrate --keep-source* has kept. The command asks for confirmation, unless you
	give *--yes*.

*volume adopt* _DOMAIN_ [_DISK_...] [*--vg* _VG_] [*--extent-size* _SIZE_] [*--read-ahead* _SIZE_] [*--thin* _POOL_]
	Copy a stopped guest's disks into two-tier disks, verify the copies, and make
	the guest use them. _DISK_ is a name such as *vda*. The default is all disks.
	The originals are kept.

*volume release* _DOMAIN_ [_DISK_...] [*--vg* _VG_]
	The reverse of *volume adopt*: copy two-tier disks into plain logical volumes.

*migrate* [_OPTION_...] _DOMAIN_ _HOST_|*--all* _HOST_...
	Move a guest to _HOST_, with its local disks, its definition and its policy.
	*--all* places every guest on one of the hosts, and can be run again to continue.
	Root must be able to *ssh*(1) to _HOST_ without any prompt. Ctrl-C stops only
	the display of progress. See _/usr/share/doc/vm-iopolicy/migration.md_.

	*--dry-run*
		Check both hosts, and print the plan.

	*--via* *iscsi://*_HOST_[*:*_PORT_]*/*_TARGET_*/*_LUN_ [*--via-secrets* _FILE_]
		Copy the disks to a LUN on a third machine, and from there to the
		destination. The LUN must be empty. _FILE_ contains its CHAP settings, in
		the format of _iscsid.conf_.

	*--vg* _VG_
		The destination's volume group. The default is the group with the same name
		as on this host.

	*--map* _FROM_*=*_TO_
		A volume group, thin pool, folder, storage pool or bridge has another name on
		the destination. The option can be repeated.

	*--parallel* _N_
		With *--all*, move up to _N_ guests at once.

	*--max-downtime* _TIME_
		How long QEMU may stop the guest, such as *500ms*.

	*--timeout* _TIME_
		Give up if the guest's memory takes longer than this, or if QEMU, after
		its first pass over the disks, does not gain on the guest's writes for
		this long. The default is *1h*.

	*--trim*
		First ask the guest agent to discard free space.

	*--no-encryption*
		Send the disks and QEMU's memory in the clear, on a private link.

	*--wipe-source*
		Zero this host's copy of the disks before deleting it.

	*--bandwidth* _RATE_
		Limit the copy to a rate such as *100MB/s* or *1Gbit/s*.

	*--suspend*
		On Xen, stop the guest while its memory moves. Its disks still move while
		it runs.

	*--keep-source*
		Keep this host's copy of the disks.

	*--link-timeout* _SECONDS_
		How long a failed link may delay the guest's writes before the copy is
		abandoned. The default is 20.

*migrate* *--resume*|*--abort* _DOMAIN_ [*--peer-lost*]
	Resolve an interrupted migration. Run this on the source. Until a migration is
	resolved, neither host starts the guest.

	*--resume* finishes the migration, or shows its progress if it is still running.
	*--abort* ends it with the guest on this host, unless the destination already
	has the guest. With *--peer-lost*, either host decides alone. Use that only if
	the other host is gone permanently.

## Internal commands

The package runs these commands itself.

*hook* *qemu*|*libxl* _NAME_ _OPERATION_ _SUB-OPERATION_ _EXTRA_
	Called by the installed libvirt hooks, with the domain's XML on standard input.

*hook* *xen* *block*|*vif* _COMMAND_
	Called by the installed Xen scripts, in the environment that *xl* gave them.

*service* [*--ended*]
	Run by _vm-iopolicy.service_. It watches the policy files, libvirt's events and
	xenstore, moves Xen's disk threads into their cgroups, and repairs drift. It
	also makes the adjustments that provide minimums, divide tenants' limits and
	follow each disk's speed. *--ended* removes those adjustments after the service
	has stopped. Read its log with *journalctl -u vm-iopolicy*.

*worker* _FILE_
	Run by *migrate* in a transient systemd unit, so that the migration continues if
	the command ends.

*peer* [*--channel*]
	Run by *migrate* on the other host, through *ssh*(1).

# EXIT STATUS

*0*
	Success. For *status*: no setting is drifted or unenforceable, but settings may
	be pending.

*1*
	The input is invalid, or the request was refused. Nothing was changed.
	For *doctor*: it found no error, but a check could not run.

*2*
	The command line is wrong.

*3*
	*status* found a setting that is drifted or unenforceable, or *doctor* found
	that the installation is broken.

*4*
	A change failed and was rolled back. For *migrate*: the guest has stayed on
	this host, with all of its data.

*5*
	A change failed and could not be rolled back, so the administrator has to act.
	For *migrate*: the migration is unresolved, and the message says what to run next.

*130*
	The command was interrupted with Ctrl-C. A migration continues in the background.

*migrate --all* exits with the highest status of any of its guests.

*status --check* exits like a monitoring plugin: 0 for OK, 1 for warning, 2 for
critical and 3 for unknown.

*hook* follows the rules of its caller: any status other than 0 refuses the operation.

# FILES

_/etc/vm-iopolicy/host.yaml_
	Settings for this host: its disks, its CPUs and how policies are applied. The
	file is optional. There is an example in _/usr/share/doc/vm-iopolicy/examples/_.

_/etc/vm-iopolicy/domains.d/_
	Policies, one in each file.

_/etc/vm-iopolicy/profiles.d/_
	Reusable settings. A file here replaces the shipped profile with the same name.

_/etc/vm-iopolicy/groups.d/_
	Tenants: one weight and one limit for several domains together.

_/etc/vm-iopolicy/rules.d/_
	JSON Schemas that every resolved policy must satisfy.

_/etc/libvirt/hooks/qemu.d/vm-iopolicy_, _/etc/libvirt/hooks/libxl.d/vm-iopolicy_
	The libvirt hooks. They run in addition to any other hook.

_/etc/xen/scripts/vif-post.d/vm-iopolicy.hook_
	The hook that Xen's stock vif scripts run.

_/etc/xen/scripts/block-iopolicy_, _/etc/xen/scripts/vif-iopolicy_
	Optional scripts that you can name in an xl config. The first is for a guest
	without a network interface, and the second is for Open vSwitch.

_/var/lib/vm-iopolicy/_
	Undo records, the last valid policy and, in _models/_, the disk models that
	*calibrate* has measured. Purging the package removes this directory, unless a
	migration is unresolved.

_/var/lib/vm-iopolicy/migrations/_
	The journal of each unresolved migration. It is the only record of which copy of
	the guest's disks is valid.

_/var/lib/vm-iopolicy/travelled/_
	Policies that arrived with migrated guests. Such a policy applies only while none
	of this host's own files matches its domain.

_/var/lib/vm-iopolicy/barred/_
	The domains that must not start on this host while their disks are being moved
	or converted.

_/var/lib/vm-iopolicy/overrides/_, _/var/lib/vm-iopolicy/paused/_
	The overrides and the pause. Removing the package ends both.

_/var/lib/prometheus/node-exporter/vm-iopolicy.prom_
	Written every minute by *vm-iopolicy-metrics.timer*, if that directory exists.

_vm-iopolicy-volumes.service_
	Activates this host's two-tier disks at boot, before guests start.

_/usr/share/vm-iopolicy/schema/_
	JSON Schemas of the policy files, for editors.

_/usr/share/doc/vm-iopolicy/_
	The manual and examples. Start with _/usr/share/doc/vm-iopolicy/README.md_.

# EXAMPLES

Find the noisy guest, and limit it to 100 requests a second for two hours:

```
vm-iopolicy top
vm-iopolicy override web1 io.limit.iops=100 --for 2h
```

Give the guest db1 four times the default share of the disks in the volume group
vg0:

```
vm-iopolicy calibrate vg0
echo 'io: {weight: 400}' >/etc/vm-iopolicy/domains.d/db1.yaml
vm-iopolicy apply db1
vm-iopolicy status db1
```

Convert the stopped guest db1 to two-tier disks, start it, and move it to host2:

```
vm-iopolicy volume adopt db1 --vg vg0
virsh start db1
vm-iopolicy migrate db1 host2
```

# SEE ALSO

*vm-iopolicy*(5), *virsh*(1), *xl*(1), *fio*(1), *lvm*(8), *systemd.resource-control*(5)
