# promtool test rules alerts.test.yml
# Each case lists every alert that fires, so a stage cannot set off another's.
rule_files: [alerts.yml]
tests:
  - name: a healthy cluster with a few slow flushes
    interval: 1m
    input_series:
      - {series: 'raftlog_append_stage_seconds_bucket{stage="flush",le="0.1"}', values: 0+995x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="flush",le="0.5"}', values: 0+1000x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="flush",le="+Inf"}', values: 0+1000x10}
      - {series: 'raftlog_is_leader', values: 1x10}
      - {series: 'up{job="raftlog"}', values: 1x10}
      - {series: 'raftlog_refusals_total{reason="DISK_FULL"}', values: 7+0x10}
      - {series: 'raftlog_follower_lag_entries', values: 20x10}
      - {series: 'raftlog_failed_repairs_total', values: 7+0x10}
      - {series: 'raftlog_follower_differs', values: 0x10}
      - {series: 'raftlog_certificate_valid_seconds', values: 3000000x10}
      - {series: 'raftlog_disk_short', values: 0x10}
      - {series: 'raftlog_bucket_up', values: 1x9 0}
      - {series: 'raftlog_archive_lacking_files', values: 5x10}
      - {series: 'raftlog_archive_lost_files', values: 0x10}
      - {series: 'raftlog_archive_bad_objects', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []

  - name: slow queue
    interval: 1m
    input_series:
      - {series: 'raftlog_append_stage_seconds_bucket{stage="queue",le="0.1"}', values: 0+900x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="queue",le="0.5"}', values: 0+1000x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="queue",le="+Inf"}', values: 0+1000x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogLeaderQueueBacksUp"}', value: 1}

  - name: slow page_cache
    interval: 1m
    input_series:
      - {series: 'raftlog_append_stage_seconds_bucket{stage="page_cache",le="0.1"}', values: 0+900x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="page_cache",le="0.5"}', values: 0+1000x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="page_cache",le="+Inf"}', values: 0+1000x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogLeaderPageCacheWriteSlow"}', value: 1}

  - name: slow flush
    interval: 1m
    input_series:
      - {series: 'raftlog_append_stage_seconds_bucket{stage="flush",le="0.1"}', values: 0+900x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="flush",le="0.5"}', values: 0+1000x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="flush",le="+Inf"}', values: 0+1000x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogLeaderDiskSyncSlow"}', value: 1}

  - name: slow quorum
    interval: 1m
    input_series:
      - {series: 'raftlog_append_stage_seconds_bucket{stage="quorum",le="0.1"}', values: 0+900x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="quorum",le="0.5"}', values: 0+1000x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="quorum",le="+Inf"}', values: 0+1000x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogFollowersSlowToAcknowledge"}', value: 1}

  - name: slow apply
    interval: 1m
    input_series:
      - {series: 'raftlog_append_stage_seconds_bucket{stage="apply",le="0.1"}', values: 0+900x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="apply",le="0.5"}', values: 0+1000x10}
      - {series: 'raftlog_append_stage_seconds_bucket{stage="apply",le="+Inf"}', values: 0+1000x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogLeaderSlowToApply"}', value: 1}

  - name: a disk is short, and refuses nothing yet
    interval: 1m
    input_series:
      - {series: 'raftlog_disk_short', values: 1x10}
      - {series: 'raftlog_refusals_total{reason="DISK_FULL"}', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogDiskRunningShort"}', value: 1}

  - name: the bucket is down
    interval: 1m
    input_series:
      - {series: 'raftlog_bucket_up', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogBucketInTrouble"}', value: 1}

  - name: a node goes on lacking files
    interval: 1m
    input_series:
      - {series: 'raftlog_archive_lacking_files', values: 5x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="RaftlogArchiveFilesLacking"}', value: 1}

  - name: a file is lost
    interval: 1m
    input_series:
      - {series: 'raftlog_archive_lost_files', values: 1x10}
      - {series: 'raftlog_archive_bad_objects', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogArchiveFileLost"}', value: 1}

  - name: an object is bad
    interval: 1m
    input_series:
      - {series: 'raftlog_archive_lost_files', values: 0x10}
      - {series: 'raftlog_archive_bad_objects', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogArchiveFileLost"}', value: 1}

  - name: everything else is wrong
    interval: 1m
    input_series:
      - {series: 'raftlog_is_leader', values: 0x10}
      - {series: 'up{job="raftlog"}', values: 0x10}
      - {series: 'raftlog_refusals_total{reason="DISK_FULL"}', values: 7+1x10}
      - {series: 'raftlog_follower_lag_entries', values: 20020x10}
      - {series: 'raftlog_failed_repairs_total', values: 7+1x10}
      - {series: 'raftlog_follower_differs', values: 1x10}
      - {series: 'raftlog_cleaner_short_of_room', values: 1x10}
      - {series: 'raftlog_certificate_valid_seconds', values: 2000000x10}
      - {series: 'raftlog_secrets_outdated', values: 1x10}
      - {series: 'raftlog_positions', values: 1000001x10}
      - {series: 'raftlog_group_missed_records', values: 0+1x10}
      - {series: 'raftlog_subscription_oldest_age_seconds', values: 1000x10}
      - {series: 'raftlog_subscription_dead_letters', values: 1x10}
      - {series: 'raftlog_subscription_missed_records', values: 0+1x10}
      - {series: 'raftlog_subscription_is_full', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RaftlogNoLeader"}', value: 1}
          - {labels: '{alertname="RaftlogEveryNodeDown"}', value: 1}
          - {labels: '{alertname="RaftlogNodeDown"}', value: 1}
          - {labels: '{alertname="RaftlogSecretsOutdated"}', value: 1}
          - {labels: '{alertname="RaftlogAppendsRefusedForDiskSpace"}', value: 1}
          - {labels: '{alertname="RaftlogFollowerFallsBehind"}', value: 1}
          - {labels: '{alertname="RaftlogCleanerHasNoRoom"}', value: 1}
          - {labels: '{alertname="RaftlogDamageNotRepaired"}', value: 1}
          - {labels: '{alertname="RaftlogReplicasDiffer"}', value: 1}
          - {labels: '{alertname="RaftlogCertificateExpiresSoon"}', value: 1}
          - {labels: '{alertname="RaftlogPositionsShortOfRoom"}', value: 1}
          - {labels: '{alertname="RaftlogGroupMissesRecords"}', value: 1}
          - {labels: '{alertname="RaftlogSubscriptionFallsBehind"}', value: 1}
          - {labels: '{alertname="RaftlogSubscriptionHasDeadLetters"}', value: 1}
          - {labels: '{alertname="RaftlogSubscriptionMissesRecords"}', value: 1}
          - {labels: '{alertname="RaftlogSubscriptionIsFull"}', value: 1}
