rule_files: [../../../examples/prometheus/vm-iopolicy.rules.yml]
evaluation_interval: 1m
tests:
  - name: drift fires once it has lasted, on a host that is not paused
    interval: 1m
    input_series:
      - {series: 'vm_iopolicy_setting_state{instance="a",domain="db",key="io.weight",state="drifted"}', values: 1x20}
      - {series: 'vm_iopolicy_setting_state{instance="a",domain="brief",key="io.weight",state="drifted"}', values: 1 1 stale}
      - {series: 'vm_iopolicy_host_setting_state{instance="a",subject="sda",key="latency",state="drifted"}', values: 1x20}
      - {series: 'vm_iopolicy_setting_state{instance="b",domain="web",key="io.weight",state="drifted"}', values: 1x20}
      - {series: 'vm_iopolicy_paused{instance="a"}', values: 0x250}
      - {series: 'vm_iopolicy_paused{instance="b"}', values: 1x250}
    alert_rule_test:
      - {eval_time: 4m, alertname: VmIopolicyDrift}
      - eval_time: 6m
        alertname: VmIopolicyDrift
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, domain: db, key: io.weight, state: drifted}
            exp_annotations: {summary: "io.weight of db has drifted, and is not being repaired"}
          - exp_labels: {severity: warning, instance: a, subject: sda, key: latency, state: drifted}
            exp_annotations: {summary: "latency of sda has drifted, and is not being repaired"}
      - {eval_time: 3h, alertname: VmIopolicyLeftPaused}
      - eval_time: 4h5m
        alertname: VmIopolicyLeftPaused
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: Repairs and refusals have been paused for four hours}

  - name: an unmet minimum has one alert, and a pending setting none
    interval: 1m
    input_series:
      - {series: 'vm_iopolicy_guest_minimum_unmet{domain="db"}', values: 1x20}
      - {series: 'vm_iopolicy_guest_minimum_unmet{domain="web"}', values: 0x20}
      - {series: 'vm_iopolicy_setting_state{domain="db",key="io.minimum",state="unenforceable"}', values: 1x20}
      - {series: 'vm_iopolicy_setting_state{domain="db",key="hugepages",state="pending"}', values: 1x20}
      - {series: 'vm_iopolicy_setting_state{domain="web",key="io.weight",state="unenforceable"}', values: 1x20}
    alert_rule_test:
      - eval_time: 6m
        alertname: VmIopolicyMinimumUnmet
        exp_alerts:
          - exp_labels: {severity: critical, domain: db}
            exp_annotations: {summary: The minimum of db is not being kept}
      - eval_time: 16m
        alertname: VmIopolicyUnenforceable
        exp_alerts:
          - exp_labels: {severity: warning, domain: web, key: io.weight, state: unenforceable}
            exp_annotations: {summary: io.weight of web cannot be enforced}

  - name: troubles
    interval: 1m
    input_series:
      - {series: 'vm_iopolicy_refused_start_timestamp_seconds{domain="db"}', values: 0x20}
      - {series: 'vm_iopolicy_refused_start_timestamp_seconds{domain="old"}', values: -90000x20}
      - {series: 'vm_iopolicy_broken_file_info{path="db.yaml"}', values: 1x20}
      - {series: 'vm_iopolicy_migration_unresolved{domain="db"}', values: 1x20}
      - {series: 'vm_iopolicy_migration_unresolved{domain="moving"}', values: 0x20}
      - {series: 'vm_iopolicy_guest_responsive{domain="db"}', values: 0x20}
      - {series: 'vm_iopolicy_guest_responsive{domain="web"}', values: 1x20}
      - {series: 'vm_iopolicy_service_up{instance="a"}', values: 0x20}
      - {series: 'vm_iopolicy_service_up{instance="b"}', values: 1x20}
      - {series: 'vm_iopolicy_collection_success{part="settings"}', values: 0x20}
      - {series: 'vm_iopolicy_collection_success{part="counters"}', values: 1x20}
      - {series: 'vm_iopolicy_collected_timestamp_seconds{instance="a"}', values: 0x20}
      - {series: 'vm_iopolicy_collected_timestamp_seconds{instance="b"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 1m
        alertname: VmIopolicyStartRefused
        exp_alerts:
          - exp_labels: {severity: critical, domain: db}
            exp_annotations: {summary: The start of db was refused}
      - eval_time: 16m
        alertname: VmIopolicyBrokenFile
        exp_alerts:
          - exp_labels: {severity: warning, path: db.yaml}
            exp_annotations: {summary: db.yaml has a fault}
      - eval_time: 16m
        alertname: VmIopolicyMigrationUnresolved
        exp_alerts:
          - exp_labels: {severity: critical, domain: db}
            exp_annotations: {summary: The migration of db waits for --resume or --abort}
      - eval_time: 16m
        alertname: VmIopolicyGuestUnresponsive
        exp_alerts:
          - exp_labels: {severity: warning, domain: db}
            exp_annotations: {summary: The QEMU or the storage of db does not answer}
      - eval_time: 16m
        alertname: VmIopolicyServiceDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: vm-iopolicy.service is not running}
      - eval_time: 16m
        alertname: VmIopolicyCollectionFailing
        exp_alerts:
          - exp_labels: {severity: warning, part: settings}
            exp_annotations: {summary: The settings cannot be collected}
      - eval_time: 16m
        alertname: VmIopolicyMetricsStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The metrics are more than ten minutes old}

  - name: shares are of time on sda, and of requests and bytes on sdb
    interval: 1m
    input_series:
      - {series: 'vm_iopolicy_guest_device_charged_seconds_total{device="sda",domain="db"}', values: 0+45x10}
      - {series: 'vm_iopolicy_guest_device_charged_seconds_total{device="sda",domain="web"}', values: 0+15x10}
      - {series: 'vm_iopolicy_guest_device_requests_total{device="sda",domain="db",direction="read"}', values: 0+60x10}
      - {series: 'vm_iopolicy_guest_device_bytes_total{device="sda",domain="db",direction="read"}', values: 0+60x10}
      - {series: 'vm_iopolicy_guest_device_requests_total{device="sdb",domain="db",direction="read"}', values: 0+60x10}
      - {series: 'vm_iopolicy_guest_device_requests_total{device="sdb",domain="web",direction="write"}', values: 0+60x10}
      - {series: 'vm_iopolicy_guest_device_bytes_total{device="sdb",domain="db",direction="read"}', values: 0+60x10}
      - {series: 'vm_iopolicy_guest_device_bytes_total{device="sdb",domain="web",direction="write"}', values: 0+180x10}
    promql_expr_test:
      - expr: round(1000 * domain_device:vm_iopolicy_share:ratio_rate5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{device="sda",domain="db"}', value: 750}
          - {labels: '{device="sda",domain="web"}', value: 250}
          - {labels: '{device="sdb",domain="db"}', value: 375}
          - {labels: '{device="sdb",domain="web"}', value: 625}

  - name: a guest's share of a datastore covers all of its disks there
    interval: 1m
    input_series:
      - {series: 'vm_iopolicy_disk_datastore_info{domain="db",disk="vda",datastore="san"}', values: 1x10}
      - {series: 'vm_iopolicy_disk_datastore_info{domain="db",disk="vdb",datastore="san"}', values: 1x10}
      - {series: 'vm_iopolicy_disk_datastore_info{domain="web",disk="vda",datastore="san"}', values: 1x10}
      - {series: 'vm_iopolicy_disk_requests_total{domain="db",disk="vda",direction="read"}', values: 0+60x10}
      - {series: 'vm_iopolicy_disk_requests_total{domain="db",disk="vdb",direction="write"}', values: 0+120x10}
      - {series: 'vm_iopolicy_disk_requests_total{domain="web",disk="vda",direction="read"}', values: 0+60x10}
      - {series: 'vm_iopolicy_disk_requests_total{domain="web",disk="vdb",direction="read"}', values: 0+600x10}
    promql_expr_test:
      - expr: domain_datastore:vm_iopolicy_share:ratio_rate5m
        eval_time: 8m
        exp_samples:
          - {labels: 'domain_datastore:vm_iopolicy_share:ratio_rate5m{domain="db",datastore="san"}', value: 0.75}
          - {labels: 'domain_datastore:vm_iopolicy_share:ratio_rate5m{domain="web",datastore="san"}', value: 0.25}
