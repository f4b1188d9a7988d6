# Alerts on the metrics of nodeboot's daemons, which Prometheus scrapes as the job `nodeboot`.
# `runbook_url` is a path in nodeboot's repository; put the address of your copy before it.
groups:
  - name: nodeboot
    rules:
      - alert: NodebootEtcdNoQuorum
        expr: max by (job, cluster) (nodeboot_etcd_quorum) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: etcd has no quorum, so the API is down.
          runbook_url: docs/fleet/monitoring.md#nodebootetcdnoquorum

      - alert: NodebootSnapshotsFailing
        expr: nodeboot_etcd_problem{reason="SnapshotFailed"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot store snapshots of etcd."
          runbook_url: docs/fleet/monitoring.md#nodebootsnapshotsfailing

      - alert: NodebootSnapshotsStale
        expr: nodeboot_etcd_snapshot_age_seconds > 2 * nodeboot_etcd_snapshot_interval_seconds
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The newest snapshot of etcd that {{ $labels.instance }} sees is {{ $value | humanizeDuration }} old.
          runbook_url: docs/fleet/monitoring.md#nodebootsnapshotsstale

      - alert: NodebootEtcdNearQuota
        expr: nodeboot_etcd_database_bytes / nodeboot_etcd_quota_bytes > 0.8
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: etcd on {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its quota.
          runbook_url: docs/fleet/monitoring.md#nodebootetcdnearquota

      # kubelet renews its own as late as after nine tenths of their lifetime.
      - alert: NodebootCertificateExpiring
        expr: >-
          (nodeboot_certificate_expiry_timestamp_seconds - time())
          / (nodeboot_certificate_expiry_timestamp_seconds - nodeboot_certificate_start_timestamp_seconds)
          < 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.path }} on {{ $labels.instance }} has not been renewed, and is near its end."
          runbook_url: docs/fleet/monitoring.md#nodebootcertificateexpiring

      - alert: NodebootCaExpiring
        expr: >-
          min by (job, cluster, ca) (
            (nodeboot_ca_expiry_timestamp_seconds - time())
            / (nodeboot_ca_expiry_timestamp_seconds - nodeboot_ca_start_timestamp_seconds)
          ) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.ca }} CA is near its end, and must be rotated.
          runbook_url: docs/fleet/monitoring.md#nodebootcaexpiring

      - alert: NodebootRolloutHalted
        expr: max by (job, cluster) (nodeboot_rollout_halts) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A config change has failed on a node, and its rollout is halted.
          runbook_url: docs/fleet/monitoring.md#nodebootrollouthalted

      # An instance in a warm pool is not meant to be Ready.
      - alert: NodebootNodeUnhealthy
        expr: nodeboot_healthy == 0 unless ignoring (phase) nodeboot_phase{phase="Standby"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not healthy."
          runbook_url: docs/fleet/monitoring.md#nodebootnodeunhealthy

      - alert: NodebootDaemonDown
        expr: up{job="nodeboot"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so no other alert can fire for it."
          runbook_url: docs/fleet/monitoring.md#nodebootdaemondown
