- name: Distribute I/O policy
  hosts: hypervisors
  become: true
  gather_facts: false
  roles: [vm_iopolicy]
