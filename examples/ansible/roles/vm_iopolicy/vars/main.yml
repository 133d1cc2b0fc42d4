# What is named comes before what names it, since the service may read each file as it lands.
vm_iopolicy_order: [host.*, groups.d/*, profiles.d/*, domains.d/*, rules.d/*]
vm_iopolicy_manifest: "{{ vm_iopolicy_config_dir }}/.ansible-managed"
