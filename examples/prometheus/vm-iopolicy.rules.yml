# Copy this to the Prometheus server, and name it under rule_files in prometheus.yml.
groups:
  - name: vm-iopolicy
    rules:
      # Each guest's share of a disk. With iocost, it is the guest's share of the disk's time.
      # Otherwise it is the mean of its share of the requests and its share of the bytes.
      - record: domain_device:vm_iopolicy_share:ratio_rate5m
        expr: |
          (
            rate(vm_iopolicy_guest_device_charged_seconds_total[5m])
            / ignoring (domain) group_left ()
            (sum without (domain) (rate(vm_iopolicy_guest_device_charged_seconds_total[5m])) > 0)
          )
          or
          (
            sum without (direction) (rate(vm_iopolicy_guest_device_requests_total[5m]))
            / ignoring (domain) group_left ()
            (sum without (direction, domain) (rate(vm_iopolicy_guest_device_requests_total[5m])) > 0)
            +
            sum without (direction) (rate(vm_iopolicy_guest_device_bytes_total[5m]))
            / ignoring (domain) group_left ()
            (sum without (direction, domain) (rate(vm_iopolicy_guest_device_bytes_total[5m])) > 0)
          ) / 2

      # Each guest's share of the requests that this host's guests send to a datastore.
      - record: domain_datastore:vm_iopolicy_share:ratio_rate5m
        expr: |
          sum without (disk) (
            vm_iopolicy_disk_datastore_info * ignoring (datastore) group_left ()
            sum without (direction) (rate(vm_iopolicy_disk_requests_total[5m]))
          )
          / ignoring (domain) group_left ()
          (
            sum without (disk, domain) (
              vm_iopolicy_disk_datastore_info * ignoring (datastore) group_left ()
              sum without (direction) (rate(vm_iopolicy_disk_requests_total[5m]))
            ) > 0
          )

      # The service repairs drift within a minute, unless it is paused.
      - alert: VmIopolicyDrift
        expr: |
          (vm_iopolicy_setting_state{state="drifted"} or vm_iopolicy_host_setting_state{state="drifted"})
          unless ignoring (domain, subject, key, state) vm_iopolicy_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.key }} of {{ $labels.domain }}{{ $labels.subject }} has drifted, and is not being repaired"

      - alert: VmIopolicyMinimumUnmet
        expr: vm_iopolicy_guest_minimum_unmet == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The minimum of {{ $labels.domain }} is not being kept"

      - alert: VmIopolicyUnenforceable
        expr: |
          vm_iopolicy_setting_state{state="unenforceable", key!="io.minimum"}
          or vm_iopolicy_host_setting_state{state="unenforceable"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.key }} of {{ $labels.domain }}{{ $labels.subject }} cannot be enforced"

      - alert: VmIopolicyStartRefused
        expr: time() - vm_iopolicy_refused_start_timestamp_seconds < 24 * 3600
        labels: {severity: critical}
        annotations:
          summary: "The start of {{ $labels.domain }} was refused"

      - alert: VmIopolicyBrokenFile
        expr: vm_iopolicy_broken_file_info
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.path }} has a fault"

      - alert: VmIopolicyMigrationUnresolved
        expr: vm_iopolicy_migration_unresolved == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The migration of {{ $labels.domain }} waits for --resume or --abort"

      - alert: VmIopolicyGuestUnresponsive
        expr: vm_iopolicy_guest_responsive == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The QEMU or the storage of {{ $labels.domain }} does not answer"

      - alert: VmIopolicyServiceDown
        expr: vm_iopolicy_service_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: vm-iopolicy.service is not running

      - alert: VmIopolicyLeftPaused
        expr: vm_iopolicy_paused == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: Repairs and refusals have been paused for four hours

      # While either of the next two alerts fires, the alerts above cannot be trusted.
      - alert: VmIopolicyCollectionFailing
        expr: vm_iopolicy_collection_success == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.part }} cannot be collected"

      - alert: VmIopolicyMetricsStale
        expr: time() - vm_iopolicy_collected_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: The metrics are more than ten minutes old
