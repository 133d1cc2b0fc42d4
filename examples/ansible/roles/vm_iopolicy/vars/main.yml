# The service may read each file as soon as it is copied, so groups and profiles are copied before
# the domains that refer to them.
vm_iopolicy_order: [host.*, groups.d/*, profiles.d/*, domains.d/*, rules.d/*]
vm_iopolicy_manifest: "{{ vm_iopolicy_config_dir }}/.ansible-managed"
