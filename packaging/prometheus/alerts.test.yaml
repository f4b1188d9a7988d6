# Run by `promtool test rules`.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  # One member without quorum is not the cluster.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_etcd_quorum{job="nodeboot", instance="a"}', values: 0x10}
      - {series: 'nodeboot_etcd_quorum{job="nodeboot", instance="b"}', values: 1x4 0x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: NodebootEtcdNoQuorum}
      - eval_time: 6m
        alertname: NodebootEtcdNoQuorum
        exp_alerts:
          - exp_labels: {severity: critical, job: nodeboot}
            exp_annotations:
              summary: etcd has no quorum, so the API is down.
              runbook_url: docs/fleet/monitoring.md#nodebootetcdnoquorum

  # One failed attempt, and other problems, are no failing store.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_etcd_problem{job="nodeboot", instance="a", reason="SnapshotFailed"}', values: 0 1 0 1x5}
      - {series: 'nodeboot_etcd_problem{job="nodeboot", instance="b", reason="SnapshotStoreShared"}', values: 1x8}
    alert_rule_test:
      - {eval_time: 2m, alertname: NodebootSnapshotsFailing}
      - eval_time: 6m
        alertname: NodebootSnapshotsFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: nodeboot, instance: a, reason: SnapshotFailed}
            exp_annotations:
              summary: a cannot store snapshots of etcd.
              runbook_url: docs/fleet/monitoring.md#nodebootsnapshotsfailing

  # Staleness goes by each node's own interval.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_etcd_snapshot_age_seconds{job="nodeboot", instance="a"}', values: 7000+60x20}
      - {series: 'nodeboot_etcd_snapshot_interval_seconds{job="nodeboot", instance="a"}', values: 3600x20}
      - {series: 'nodeboot_etcd_snapshot_age_seconds{job="nodeboot", instance="b"}', values: 80000+60x20}
      - {series: 'nodeboot_etcd_snapshot_interval_seconds{job="nodeboot", instance="b"}', values: 86400x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: NodebootSnapshotsStale}
      - eval_time: 20m
        alertname: NodebootSnapshotsStale
        exp_alerts:
          - exp_labels: {severity: critical, job: nodeboot, instance: a}
            exp_annotations:
              summary: The newest snapshot of etcd that a sees is 2h 16m 40s old.
              runbook_url: docs/fleet/monitoring.md#nodebootsnapshotsstale

  # The quota.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_etcd_database_bytes{job="nodeboot", instance="a"}', values: 90x15}
      - {series: 'nodeboot_etcd_quota_bytes{job="nodeboot", instance="a"}', values: 100x15}
      - {series: 'nodeboot_etcd_database_bytes{job="nodeboot", instance="b"}', values: 79x15}
      - {series: 'nodeboot_etcd_quota_bytes{job="nodeboot", instance="b"}', values: 100x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: NodebootEtcdNearQuota
        exp_alerts:
          - exp_labels: {severity: critical, job: nodeboot, instance: a}
            exp_annotations:
              summary: etcd on a uses 90% of its quota.
              runbook_url: docs/fleet/monitoring.md#nodebootetcdnearquota

  # Both end in a day, but one has lasted only a day so far.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_certificate_start_timestamp_seconds{job="nodeboot", instance="a", path="/old"}', values: -31449600+0x15}
      - {series: 'nodeboot_certificate_expiry_timestamp_seconds{job="nodeboot", instance="a", path="/old"}', values: 86400x15}
      - {series: 'nodeboot_certificate_start_timestamp_seconds{job="nodeboot", instance="a", path="/short"}', values: -86400+0x15}
      - {series: 'nodeboot_certificate_expiry_timestamp_seconds{job="nodeboot", instance="a", path="/short"}', values: 86400x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: NodebootCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: critical, job: nodeboot, instance: a, path: /old}
            exp_annotations:
              summary: /old on a has not been renewed, and is near its end.
              runbook_url: docs/fleet/monitoring.md#nodebootcertificateexpiring

  # Of ten years, one CA has eleven months left and the other thirteen. Two nodes make one alert.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_ca_start_timestamp_seconds{job="nodeboot", instance="a", ca="etcd"}', values: -286500000+0x15}
      - {series: 'nodeboot_ca_expiry_timestamp_seconds{job="nodeboot", instance="a", ca="etcd"}', values: 28860000x15}
      - {series: 'nodeboot_ca_start_timestamp_seconds{job="nodeboot", instance="b", ca="etcd"}', values: -286500000+0x15}
      - {series: 'nodeboot_ca_expiry_timestamp_seconds{job="nodeboot", instance="b", ca="etcd"}', values: 28860000x15}
      - {series: 'nodeboot_ca_start_timestamp_seconds{job="nodeboot", instance="a", ca="cluster"}', values: -281200000+0x15}
      - {series: 'nodeboot_ca_expiry_timestamp_seconds{job="nodeboot", instance="a", ca="cluster"}', values: 34160000x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: NodebootCaExpiring
        exp_alerts:
          - exp_labels: {severity: warning, job: nodeboot, ca: etcd}
            exp_annotations:
              summary: The etcd CA is near its end, and must be rotated.
              runbook_url: docs/fleet/monitoring.md#nodebootcaexpiring

  # A halt lasts through a change of coordinator.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_rollout_halts{job="nodeboot", instance="a"}', values: 0 0 1 0 0 0}
      - {series: 'nodeboot_rollout_halts{job="nodeboot", instance="b"}', values: 0 0 0 1 1 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: NodebootRolloutHalted}
      - eval_time: 4m
        alertname: NodebootRolloutHalted
        exp_alerts:
          - exp_labels: {severity: warning, job: nodeboot}
            exp_annotations:
              summary: A config change has failed on a node, and its rollout is halted.
              runbook_url: docs/fleet/monitoring.md#nodebootrollouthalted

  # A reboot and a warm pool are no illness.
  - interval: 1m
    input_series:
      - {series: 'nodeboot_healthy{job="nodeboot", instance="ill"}', values: 0x20}
      - {series: 'nodeboot_phase{job="nodeboot", instance="ill", phase="Degraded"}', values: 1x20}
      - {series: 'nodeboot_healthy{job="nodeboot", instance="rebooting"}', values: 1x10 0x5 1x5}
      - {series: 'nodeboot_healthy{job="nodeboot", instance="warm"}', values: 0x20}
      - {series: 'nodeboot_phase{job="nodeboot", instance="warm", phase="Standby"}', values: 1x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: NodebootNodeUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, job: nodeboot, instance: ill}
            exp_annotations:
              summary: ill is not healthy.
              runbook_url: docs/fleet/monitoring.md#nodebootnodeunhealthy

  # A daemon that is gone.
  - interval: 1m
    input_series:
      - {series: 'up{job="nodeboot", instance="a"}', values: 1 0x15}
      - {series: 'up{job="nodeboot", instance="b"}', values: 1x16}
    alert_rule_test:
      - {eval_time: 5m, alertname: NodebootDaemonDown}
      - eval_time: 15m
        alertname: NodebootDaemonDown
        exp_alerts:
          - exp_labels: {severity: warning, job: nodeboot, instance: a}
            exp_annotations:
              summary: a does not answer, so no other alert can fire for it.
              runbook_url: docs/fleet/monitoring.md#nodebootdaemondown
