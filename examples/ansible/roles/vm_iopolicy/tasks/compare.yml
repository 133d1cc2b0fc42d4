# Without this check, a mistyped path would look like a request to remove every file.
- name: Require the first source folder
  ansible.builtin.assert:
    that: vm_iopolicy_sources[0] is directory
    fail_msg: "{{ vm_iopolicy_sources[0] }} is not a folder; set vm_iopolicy_sources"
    quiet: true

- name: Start with no files
  ansible.builtin.set_fact:
    vm_iopolicy_files: {}
    vm_iopolicy_edited: []

- name: List the sources
  vars:
    vm_iopolicy_found: >-
      {{ query('ansible.builtin.fileglob', item.1 ~ '/' ~ item.0)
         | select('search', '[.](ya?ml|json|YA?ML|JSON)$') | sort }}
  ansible.builtin.set_fact:
    vm_iopolicy_files: >-
      {{ vm_iopolicy_files
         | combine(dict(vm_iopolicy_found | map('relpath', item.1) | zip(vm_iopolicy_found))) }}
  loop: "{{ vm_iopolicy_order | product(vm_iopolicy_sources | map('realpath')) | list }}"
  loop_control:
    label: "{{ item.1 }}/{{ item.0 }}"
  when: (item.1 ~ '/' ~ item.0) | dirname is directory

- name: List the host's files
  ansible.builtin.find:
    paths: ["{{ vm_iopolicy_config_dir }}"]
    recurse: true
    depth: 2
    follow: true
    hidden: true
    get_checksum: true
  register: vm_iopolicy_listing

- name: Require the package
  ansible.builtin.assert:
    that: vm_iopolicy_config_dir not in vm_iopolicy_listing.skipped_paths
    fail_msg: "{{ vm_iopolicy_config_dir }} is missing; install the package vm-iopolicy"
    quiet: true

- name: Read which files this role manages
  ansible.builtin.slurp:
    src: "{{ vm_iopolicy_manifest }}"
  register: vm_iopolicy_record
  when: vm_iopolicy_manifest | basename in vm_iopolicy_listing.files | map(attribute='path') | map('basename')

- name: Record the host's files and their checksums
  ansible.builtin.set_fact:
    vm_iopolicy_checksums: >-
      {{ dict(vm_iopolicy_listing.files | map(attribute='path') | map('relpath', vm_iopolicy_config_dir)
              | zip(vm_iopolicy_listing.files | map(attribute='checksum'))) }}
    vm_iopolicy_managed: >-
      {{ (vm_iopolicy_record.content | b64decode | from_json).files
         if vm_iopolicy_record.content is defined else [] }}

# Only these files are copied, which saves two round trips for each unchanged file.
- name: Find the new and edited files
  ansible.builtin.set_fact:
    vm_iopolicy_edited: "{{ vm_iopolicy_edited + [item] }}"
  loop: "{{ vm_iopolicy_files | list }}"
  when: >-
    vm_iopolicy_checksums[item] | default('')
    != lookup('ansible.builtin.file', vm_iopolicy_files[item], rstrip=false) | checksum

- name: Find the files that are no longer in the sources
  vars:
    vm_iopolicy_left: >-
      {{ vm_iopolicy_managed | select('in', vm_iopolicy_checksums) | reject('in', vm_iopolicy_files) | list }}
  ansible.builtin.set_fact:
    vm_iopolicy_stale: "{{ vm_iopolicy_left if vm_iopolicy_prune | bool else [] }}"
    vm_iopolicy_kept: "{{ [] if vm_iopolicy_prune | bool else vm_iopolicy_left }}"
