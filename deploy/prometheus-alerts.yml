# Alert rules for evenkeel's /metrics. Add this file to Prometheus's `rule_files`.
# Every instance reports the database's figures, so the rules take the highest. With several databases, add the label
# that tells them apart to each `by`.
groups:
  - name: evenkeel-delivery
    rules:
      - alert: EvenkeelNotReady
        expr: evenkeel_ready == 0 or evenkeel_database_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not getting its work done"
          description: "Its /readyz gives the reason."
      - alert: EvenkeelMessagesOverdue
        expr: max by (job) (evenkeel_outbox_oldest_pending_seconds) > 120
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The oldest pending message has waited {{ $value | humanizeDuration }}"
          description: "Run `evenkeel doctor`."
      - alert: EvenkeelMessagesFailed
        expr: max by (job) (evenkeel_outbox_messages{status="failed"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} messages cannot be published, and hold up their keys"
      - alert: EvenkeelDeadLetters
        expr: max by (job, consumer) (evenkeel_consumer_messages{status="parked"}) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} has given up on {{ $value }} messages"
      - alert: EvenkeelConsumerFallingBehind
        expr: max by (job, consumer) (evenkeel_consumer_lag > 0 and delta(evenkeel_consumer_lag[10m]) >= 0)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} is {{ $value }} messages behind, and not catching up"
      - alert: EvenkeelConsumerLostMessages
        expr: >-
          increase(evenkeel_consumer_losses_total[1h]) > 0
          or (evenkeel_consumer_losses_total unless evenkeel_consumer_losses_total offset 1h)
          or evenkeel_consumer_stopped_partitions > 0
        labels: { severity: critical }
        annotations:
          summary: "Kafka had removed messages before {{ $labels.consumer }} read them"
          description: "Its partitions stay stopped until a person decides. `evenkeel doctor` names the steps."
      - alert: EvenkeelLeftPaused
        expr: max by (job, service) (evenkeel_paused) == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has been paused for four hours"

  - name: evenkeel-reconciliation
    rules:
      - alert: EvenkeelRunFailed
        expr: max by (job, reconciliation) (evenkeel_last_run_failed) == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The last run of {{ $labels.reconciliation }} failed"
      # Two days suit a daily job.
      - alert: EvenkeelRunOverdue
        expr: time() - max by (job, reconciliation) (evenkeel_last_success_timestamp_seconds) > 2 * 86400
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.reconciliation }} has not succeeded for {{ $value | humanizeDuration }}"
      - alert: EvenkeelBreakerTripped
        expr: max by (job, reconciliation) (evenkeel_breaker_tripped) == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.reconciliation }} found an implausible amount of drift; check its sources"
      - alert: EvenkeelCompensationsFailed
        expr: max by (job, reconciliation) (evenkeel_compensations{status="failed"}) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} compensations of {{ $labels.reconciliation }} are parked"
      - alert: EvenkeelApprovalsWaiting
        expr: max by (job, reconciliation) (evenkeel_compensations{status=~"proposed|manual"}) > 0
        for: 24h
        labels: { severity: warning }
        annotations:
          summary: "Compensations of {{ $labels.reconciliation }} have waited for people for a day"
      - alert: EvenkeelWebhookFailing
        expr: increase(evenkeel_alerts_total{outcome="failed"}[30m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "evenkeel's own alerts are not reaching their webhook"
  - name: evenkeel-coordination
    rules:
      - alert: EvenkeelTransactionsStuck
        expr: max by (job) (evenkeel_transactions{status="stuck"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} transactions are stuck, and wait for a person"
  - name: evenkeel-shards
    rules:
      - alert: EvenkeelShardDown
        expr: max by (job, shard) (evenkeel_shard_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The shard {{ $labels.shard }} cannot be used"
      - alert: EvenkeelReplicaBehind
        expr: max by (job, replica) (evenkeel_replica_healthy) == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.replica }} is past its limit on lag, or its replication is broken"
