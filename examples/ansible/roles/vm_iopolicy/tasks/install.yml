- name: Install the new and edited files
  ansible.builtin.copy:
    src: "{{ vm_iopolicy_files[item] }}"
    dest: "{{ vm_iopolicy_config_dir }}/{{ item }}"
    mode: "0644"
    validate: >-
      vm-iopolicy --config-dir {{ vm_iopolicy_scratch.path | quote }}
      check %s --as {{ item | quote | replace('%', '%%') }}
  loop: "{{ vm_iopolicy_edited }}"

- name: Remove the stale files
  ansible.builtin.file:
    path: "{{ vm_iopolicy_config_dir }}/{{ item }}"
    state: absent
  loop: "{{ vm_iopolicy_stale }}"

- name: Record which files this role manages
  vars:
    vm_iopolicy_names: "{{ (vm_iopolicy_files | list + vm_iopolicy_kept) | sort }}"
  ansible.builtin.copy:
    content: "{{ {'version': 1, 'files': vm_iopolicy_names} | to_nice_json }}\n"
    dest: "{{ vm_iopolicy_manifest }}"
    mode: "0644"
  when: vm_iopolicy_names != vm_iopolicy_managed
