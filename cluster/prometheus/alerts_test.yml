# promtool test rules cluster/prometheus/alerts_test.yml
# The clock starts at 0, and so do the timestamps.
rule_files: [alerts.yml]
evaluation_interval: 5m

tests:
  - name: lists go stale after 26 hours, until the next success
    interval: 5m
    input_series:
      - series: mccr_last_success_timestamp_seconds{pipeline="a", record="last_success"}
        values: 0x335 100800x24
      - series: mccr_run_start_timestamp_seconds{pipeline="a", record="last_run"}
        values: 0x360
    alert_rule_test:
      - {eval_time: 25h55m, alertname: MccrNoFreshLists, exp_alerts: []}
      - eval_time: 26h20m
        alertname: MccrNoFreshLists
        exp_alerts: &stale
          - exp_labels: {pipeline: a, severity: critical}
            exp_annotations:
              summary: a has published no lists for 26 hours, or ever.
              runbook_url: docs/monitoring.md#mccrnofreshlists
      - {eval_time: 28h5m, alertname: MccrNoFreshLists, exp_alerts: []}

  - name: another pipeline's success does not hide one that never published
    interval: 5m
    input_series:
      - series: mccr_run_start_timestamp_seconds{pipeline="a", record="last_run"}
        values: 0x24
      - series: mccr_last_success_timestamp_seconds{pipeline="a", record="last_success"}
        values: _x12 3600x12
      - series: mccr_run_start_timestamp_seconds{pipeline="b", record="last_run"}
        values: 0x24
      - series: mccr_last_success_timestamp_seconds{pipeline="b", record="last_success"}
        values: 0x24
    alert_rule_test:
      - {eval_time: 30m, alertname: MccrNoFreshLists, exp_alerts: *stale}
      - {eval_time: 1h10m, alertname: MccrNoFreshLists, exp_alerts: []}

  - name: there are no metrics at all
    interval: 5m
    input_series:
      - series: mccr_run_start_timestamp_seconds{pipeline="a", record="last_run"}
        values: _x12 3000x12
      - series: mccr_last_success_timestamp_seconds{pipeline="a", record="last_success"}
        values: _x12 3600x12
    alert_rule_test:
      - eval_time: 30m
        alertname: MccrNoFreshLists
        exp_alerts:
          - exp_labels: {record: last_run, severity: critical}
            exp_annotations:
              summary: Every pipeline has published no lists for 26 hours, or ever.
              runbook_url: docs/monitoring.md#mccrnofreshlists
      - {eval_time: 1h10m, alertname: MccrNoFreshLists, exp_alerts: []}

  - name: a run fails, the next is held back, the third publishes
    interval: 5m
    input_series:
      - series: mccr_run_outcome{pipeline="a", record="last_run", outcome="failed"}
        values: 0 1 0 0
      - series: mccr_run_outcome{pipeline="a", record="last_run", outcome="held_back"}
        values: 0 0 1 0
      - series: mccr_run_outcome{pipeline="a", record="last_run", outcome="published"}
        values: 1 0 0 1
    alert_rule_test:
      - {eval_time: 0m, alertname: MccrRunFailed, exp_alerts: []}
      - eval_time: 5m
        alertname: MccrRunFailed
        exp_alerts:
          - exp_labels: {pipeline: a, outcome: failed, severity: warning}
            exp_annotations:
              summary: "The last run of a did not finish: failed."
              runbook_url: docs/monitoring.md#mccrrunfailed
      - {eval_time: 10m, alertname: MccrRunFailed, exp_alerts: []}
      - {eval_time: 5m, alertname: MccrRunHeldBack, exp_alerts: []}
      - eval_time: 10m
        alertname: MccrRunHeldBack
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: A quality check kept the last run of a from being published.
              runbook_url: docs/monitoring.md#mccrrunheldback
      - {eval_time: 15m, alertname: MccrRunHeldBack, exp_alerts: []}

  - name: a driver is killed before it can push, and a later run ends
    interval: 5m
    input_series:
      - series: mccr_run_start_timestamp_seconds{pipeline="a", record="last_run"}
        values: 600x107 30000x120
      - series: mccr_run_end_timestamp_seconds{pipeline="a", record="last_run"}
        values: 0x107 32000x120
    alert_rule_test:
      - {eval_time: 7h, alertname: MccrRunFailed, exp_alerts: []}
      - eval_time: 8h
        alertname: MccrRunFailed
        exp_alerts:
          - exp_labels: {pipeline: a, outcome: vanished, severity: warning}
            exp_annotations:
              summary: "The last run of a did not finish: vanished."
              runbook_url: docs/monitoring.md#mccrrunfailed
      - {eval_time: 9h5m, alertname: MccrRunFailed, exp_alerts: []}
      - {eval_time: 18h, alertname: MccrRunFailed, exp_alerts: []}

  - name: training stalls and goes on; a long stage of another kind is no stall
    interval: 5m
    input_series:
      - series: mccr_progress_timestamp_seconds{pipeline="a"}
        values: 0x7 2400+300x3
      - series: mccr_stage_active{pipeline="a", stage="train"}
        values: 1x11
      - series: mccr_progress_timestamp_seconds{pipeline="b"}
        values: 0x11
      - series: mccr_stage_active{pipeline="b", stage="train"}
        values: 0x11
      - series: mccr_stage_active{pipeline="b", stage="prepare"}
        values: 1x11
    alert_rule_test:
      - {eval_time: 15m, alertname: MccrTrainingStalled, exp_alerts: []}
      - eval_time: 30m
        alertname: MccrTrainingStalled
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: Training of a has made no progress for 20 minutes.
              runbook_url: docs/monitoring.md#mccrtrainingstalled
      - {eval_time: 45m, alertname: MccrTrainingStalled, exp_alerts: []}

  - name: accuracy drops on validation, then in the outcomes, and recovers
    interval: 5m
    input_series:
      - series: mccr_ndcg_trend_ratio{pipeline="a", record="last_run", source="validation"}
        values: 0.95 0.8 1 1
      - series: mccr_ndcg_trend_ratio{pipeline="a", record="last_run", source="outcomes"}
        values: 1.1 1.1 0.7 0.9
    alert_rule_test:
      - {eval_time: 0m, alertname: MccrAccuracyDropped, exp_alerts: []}
      - eval_time: 5m
        alertname: MccrAccuracyDropped
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: NDCG@20 of a has for 3 days been 80% of its earlier mean.
              runbook_url: docs/monitoring.md#mccraccuracydropped
      - {eval_time: 10m, alertname: MccrAccuracyDropped, exp_alerts: []}
      - {eval_time: 5m, alertname: MccrOutcomesDropped, exp_alerts: []}
      - eval_time: 10m
        alertname: MccrOutcomesDropped
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: The lists of a have for 3 days had at most 70% of their earlier NDCG@20.
              runbook_url: docs/monitoring.md#mccroutcomesdropped
      - {eval_time: 15m, alertname: MccrOutcomesDropped, exp_alerts: []}

  - name: the lists are level with trending, lose to it, and beat it
    interval: 5m
    input_series:
      - series: mccr_outcomes_ndcg_lead{pipeline="a", record="last_run", bound="low"}
        values: -0.02 -0.04 0.01
      - series: mccr_outcomes_ndcg_lead{pipeline="a", record="last_run", bound="high"}
        values: 0.01 -0.01 0.04
    alert_rule_test:
      - {eval_time: 0m, alertname: MccrListsLostToTrending, exp_alerts: []}
      - eval_time: 5m
        alertname: MccrListsLostToTrending
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: The published lists of a did worse than trending, by more than chance explains.
              runbook_url: docs/monitoring.md#mccrlistslosttotrending
      - {eval_time: 10m, alertname: MccrListsLostToTrending, exp_alerts: []}

  - name: the export stands still for a night
    interval: 5m
    input_series:
      - series: mccr_check_value{pipeline="a", record="last_run", check="new_ratings"}
        values: 120 0 90
      - series: mccr_check_value{pipeline="a", record="last_run", check="same_ids"}
        values: 0 0 0
    alert_rule_test:
      - {eval_time: 0m, alertname: MccrNoNewRatings, exp_alerts: []}
      - eval_time: 5m
        alertname: MccrNoNewRatings
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: The last run of a found no new rating in its input.
              runbook_url: docs/monitoring.md#mccrnonewratings
      - {eval_time: 10m, alertname: MccrNoNewRatings, exp_alerts: []}

  - name: many rows are rejected one night
    interval: 5m
    input_series:
      - series: mccr_input_rows{pipeline="a", record="last_run"}
        values: 1000 1000 1000
      - series: mccr_input_rejected_rows{pipeline="a", record="last_run"}
        values: 5 30 0
    alert_rule_test:
      - {eval_time: 0m, alertname: MccrManyRowsRejected, exp_alerts: []}
      - eval_time: 5m
        alertname: MccrManyRowsRejected
        exp_alerts:
          - exp_labels: {pipeline: a, severity: warning}
            exp_annotations:
              summary: The last run of a rejected 3% of its rows.
              runbook_url: docs/monitoring.md#mccrmanyrowsrejected
      - {eval_time: 10m, alertname: MccrManyRowsRejected, exp_alerts: []}
