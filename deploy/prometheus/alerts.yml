# docs/latency.md says what to do about each stage. The scrape job must be named raftlog.
groups:
  - name: raftlog-stages
    # Each fires when more than 1 append in 100 spends over 100 ms in its stage.
    rules:
      - alert: RaftlogLeaderQueueBacksUp
        expr: histogram_quantile(0.99, rate(raftlog_append_stage_seconds_bucket{stage="queue"}[2m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Appends wait in line on {{ $labels.instance }}: it is short of CPU, or behind a stalled write"
      - alert: RaftlogLeaderPageCacheWriteSlow
        expr: histogram_quantile(0.99, rate(raftlog_append_stage_seconds_bucket{stage="page_cache"}[2m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Writes to the page cache stall on {{ $labels.instance }}: look at memory and dirty pages, not at the sync"
      - alert: RaftlogLeaderDiskSyncSlow
        expr: histogram_quantile(0.99, rate(raftlog_append_stage_seconds_bucket{stage="flush"}[2m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The disk of the leader, {{ $labels.instance }}, is slow to sync"
      - alert: RaftlogFollowersSlowToAcknowledge
        expr: histogram_quantile(0.99, rate(raftlog_append_stage_seconds_bucket{stage="quorum"}[2m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} waits for its followers: look at their disks and the network"
      - alert: RaftlogLeaderSlowToApply
        expr: histogram_quantile(0.99, rate(raftlog_append_stage_seconds_bucket{stage="apply"}[2m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is slow to apply committed entries: it is short of CPU, or busy with readers"

  - name: raftlog-cluster
    rules:
      - alert: RaftlogNoLeader
        expr: max by (job) (raftlog_is_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No node leads, so nothing can be appended"
      - alert: RaftlogEveryNodeDown
        expr: max by (job) (up{job="raftlog"}) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No node answers"
      - alert: RaftlogNodeDown
        expr: up{job="raftlog"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: RaftlogAppendsRefusedForDiskSpace
        expr: rate(raftlog_refusals_total{reason="DISK_FULL"}[2m]) > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses appends, because the leader or a majority is out of disk space"
      - alert: RaftlogDiskRunningShort
        expr: raftlog_disk_short == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is running short of disk space: add room, shorten retention, or use a bucket"
      - alert: RaftlogBucketInTrouble
        expr: raftlog_bucket_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The bucket fails or is slow for {{ $labels.instance }}, so old records pile up on the disks: `raftlog status` says why"
      - alert: RaftlogArchiveFilesLacking
        expr: raftlog_archive_lacking_files > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks files of the archive, so those have too few copies"
      - alert: RaftlogArchiveFileLost
        expr: raftlog_archive_lost_files + raftlog_archive_bad_objects > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} finds no good copy of a file of the archive: `raftlog status` names the file"
      - alert: RaftlogFollowerFallsBehind
        expr: raftlog_follower_lag_entries > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.follower }} is far behind, so one more failure would stall appends"
      - alert: RaftlogCleanerHasNoRoom
        expr: raftlog_cleaner_short_of_room == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot clean, because the leader or a majority is short of disk space"
      - alert: RaftlogDamageNotRepaired
        expr: rate(raftlog_failed_repairs_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a damaged segment or file that it cannot repair"
      - alert: RaftlogReplicasDiffer
        expr: raftlog_follower_differs == 1
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.follower }} does not hold what the leader holds: keep both folders"
      - alert: RaftlogCertificateExpiresSoon
        expr: raftlog_certificate_valid_seconds < 2592000
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within 30 days"
      - alert: RaftlogSecretsOutdated
        expr: raftlog_secrets_outdated == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot load its tokens or certificates, so the old ones still work: its log says why"
      - alert: RaftlogPositionsShortOfRoom
        expr: max(raftlog_positions) > 1000000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The table of positions is full, so new groups may be refused: delete the groups that are no longer used"
      - alert: RaftlogGroupMissesRecords
        expr: max by (topic, group) (raftlog_group_missed_records) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "Records of {{ $labels.topic }} were deleted before {{ $labels.group }} had read them"
      - alert: RaftlogSubscriptionFallsBehind
        expr: max by (topic, subscription) (raftlog_subscription_oldest_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} of {{ $labels.topic }} has left a record unsettled for over 15 minutes"
      - alert: RaftlogSubscriptionHasDeadLetters
        expr: max by (topic, subscription) (raftlog_subscription_dead_letters) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} of {{ $labels.topic }} has dead letters: read them, and redrive"
      - alert: RaftlogSubscriptionMissesRecords
        expr: max by (topic, subscription) (delta(raftlog_subscription_missed_records[1h])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "Records were removed before {{ $labels.subscription }} of {{ $labels.topic }} had settled them"
      - alert: RaftlogSubscriptionIsFull
        expr: max by (topic, subscription) (raftlog_subscription_is_full) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} of {{ $labels.topic }} takes no new record until some are settled"
