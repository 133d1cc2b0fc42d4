- name: Apply the policy, or in check mode plan it
  vars:
    vm_iopolicy_report: "{{ vm_iopolicy_run.stdout | default('{}', true) | from_json }}"
    # apply reports on the host under "host", and plan at the top level of its report.
    vm_iopolicy_host_report:
      name: the host
      changes: "{{ vm_iopolicy_report.host.changes | default(vm_iopolicy_report.host_effects) | default([]) }}"
      warnings: "{{ vm_iopolicy_report.host.warnings | default(vm_iopolicy_report.warnings) | default([]) }}"
    vm_iopolicy_parts: "{{ vm_iopolicy_report.domains | default([]) + [vm_iopolicy_host_report] }}"
  block:
    - name: Run vm-iopolicy
      vars:
        vm_iopolicy_folder: "{{ vm_iopolicy_scratch.path if ansible_check_mode and vm_iopolicy_differs | bool else vm_iopolicy_config_dir }}"
      ansible.builtin.command:
        argv: [vm-iopolicy, --config-dir, "{{ vm_iopolicy_folder }}", "{{ 'plan' if ansible_check_mode else 'apply' }}", --json]
      register: vm_iopolicy_run
      check_mode: false
      changed_when: vm_iopolicy_parts | selectattr('changes') | list | length > 0

    - name: Show the settings that are not in force
      ansible.builtin.debug:
        msg: "{{ item.warnings }}"
      loop: "{{ vm_iopolicy_parts | selectattr('warnings') | list }}"
      loop_control:
        label: "{{ item.name }}"
