- name: Compare the sources with the host
  ansible.builtin.import_tasks: compare.yml

- name: Validate, install and apply
  vars:
    vm_iopolicy_differs: "{{ (vm_iopolicy_edited + vm_iopolicy_stale) | length > 0 }}"
  block:
    - name: Validate the result before anything is installed
      ansible.builtin.import_tasks: validate.yml
      when: vm_iopolicy_differs | bool

    - name: Install the files
      ansible.builtin.import_tasks: install.yml

    - name: Put them in force
      ansible.builtin.import_tasks: apply.yml
  always:
    - name: Remove the scratch folder
      ansible.builtin.file:
        path: "{{ vm_iopolicy_scratch.path }}"
        state: absent
      when: vm_iopolicy_scratch.path is defined
      check_mode: false
      changed_when: false
