# Folders on the controller, each laid out like /etc/vm-iopolicy. The first must exist.
# A file in a later folder replaces the file of the same name in an earlier folder.
vm_iopolicy_sources:
  - "{{ playbook_dir }}/policy/all"
  - "{{ playbook_dir }}/policy/hosts/{{ inventory_hostname }}"

# Whether to remove files that this role has managed and that are no longer in the sources.
vm_iopolicy_prune: false

vm_iopolicy_config_dir: /etc/vm-iopolicy
