# The new files are checked together, so that files which refer to each other can change in one run.
# Only a scratch folder is written, so this runs in check mode too.
- name: Validate the new files in a scratch folder
  check_mode: false
  diff: false
  block:
    - name: Make the scratch folder
      ansible.builtin.tempfile:
        state: directory
        prefix: vm-iopolicy.
      register: vm_iopolicy_scratch
      changed_when: false

    # Symbolic links are followed. Through a copied link, the next tasks would write to real files.
    - name: Copy the host's files to it
      ansible.builtin.command:
        argv: [cp, --recursive, --dereference, "{{ vm_iopolicy_config_dir }}/.", "{{ vm_iopolicy_scratch.path }}"]
      changed_when: false

    - name: Add the new and edited files to it
      ansible.builtin.copy:
        src: "{{ vm_iopolicy_files[item] }}"
        dest: "{{ vm_iopolicy_scratch.path }}/{{ item }}"
        mode: "0644"
      loop: "{{ vm_iopolicy_edited }}"
      changed_when: false

    - name: Take the stale files out of it
      ansible.builtin.file:
        path: "{{ vm_iopolicy_scratch.path }}/{{ item }}"
        state: absent
      loop: "{{ vm_iopolicy_stale }}"
      changed_when: false

    - name: Check it
      ansible.builtin.command:
        argv: [vm-iopolicy, --config-dir, "{{ vm_iopolicy_scratch.path }}", check]
      register: vm_iopolicy_check
      changed_when: false
      failed_when: vm_iopolicy_check.rc not in [0, 1]

- name: Require valid files
  vars:
    vm_iopolicy_messages: "{{ vm_iopolicy_check.stderr_lines | map('replace', vm_iopolicy_scratch.path ~ '/', '') | list }}"
  ansible.builtin.debug:
    msg: "{{ vm_iopolicy_messages }}"
  when: vm_iopolicy_check.rc != 0 or vm_iopolicy_check.stderr != ''
  failed_when: vm_iopolicy_check.rc != 0
