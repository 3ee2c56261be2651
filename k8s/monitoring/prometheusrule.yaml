# Written by update-rules.sh from cluster/prometheus/alerts.yml. Edit that file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mccr
spec:
  groups:
    - name: mccr
      rules:
        # The second part covers a pipeline that has run but never published; the third, no sign of any pipeline.
        - alert: MccrNoFreshLists
          expr: |
            time() - max by (pipeline) (mccr_last_success_timestamp_seconds{record="last_success"}) > 26 * 3600
            or
            (
              max by (pipeline) (mccr_run_start_timestamp_seconds{record="last_run"})
              unless on (pipeline) mccr_last_success_timestamp_seconds{record="last_success"}
            )
            or
            absent(mccr_run_start_timestamp_seconds{record="last_run"})
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: '{{ or $labels.pipeline "Every pipeline" }} has published no lists for 26 hours, or ever.'
            runbook_url: docs/monitoring.md#mccrnofreshlists

        # The second part is a driver that was killed before it could push: started, never ended, past the deadline.
        - alert: MccrRunFailed
          expr: |
            max by (pipeline, outcome) (mccr_run_outcome{record="last_run", outcome=~"failed|bad_input|stopped"}) == 1
            or
            label_replace(
              max by (pipeline) (
                mccr_run_start_timestamp_seconds{record="last_run"} < time() - 7 * 3600
                unless mccr_run_end_timestamp_seconds >= mccr_run_start_timestamp_seconds
              ),
              "outcome", "vanished", "", ""
            )
          labels:
            severity: warning
          annotations:
            summary: "The last run of {{ $labels.pipeline }} did not finish: {{ $labels.outcome }}."
            runbook_url: docs/monitoring.md#mccrrunfailed

        - alert: MccrRunHeldBack
          expr: max by (pipeline) (mccr_run_outcome{record="last_run", outcome="held_back"}) == 1
          labels:
            severity: warning
          annotations:
            summary: A quality check kept the last run of {{ $labels.pipeline }} from being published.
            runbook_url: docs/monitoring.md#mccrrunheldback

        - alert: MccrTrainingStalled
          expr: |
            max by (pipeline) (
              time() - mccr_progress_timestamp_seconds{record=""} > 15 * 60
              and ignoring (stage) mccr_stage_active{record="", stage="train"} == 1
            )
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: Training of {{ $labels.pipeline }} has made no progress for 20 minutes.
            runbook_url: docs/monitoring.md#mccrtrainingstalled

        # The job compares the nights itself, so that no rule needs more history than a Prometheus keeps by default.
        - alert: MccrAccuracyDropped
          expr: max by (pipeline) (mccr_ndcg_trend_ratio{record="last_run", source="validation"}) < 0.85
          labels:
            severity: warning
          annotations:
            summary: NDCG@20 of {{ $labels.pipeline }} has for 3 days been {{ $value | humanizePercentage }} of its earlier mean.
            runbook_url: docs/monitoring.md#mccraccuracydropped

        - alert: MccrOutcomesDropped
          expr: max by (pipeline) (mccr_ndcg_trend_ratio{record="last_run", source="outcomes"}) < 0.85
          labels:
            severity: warning
          annotations:
            summary: The lists of {{ $labels.pipeline }} have for 3 days had at most {{ $value | humanizePercentage }} of their earlier NDCG@20.
            runbook_url: docs/monitoring.md#mccroutcomesdropped

        - alert: MccrListsLostToTrending
          expr: max by (pipeline) (mccr_outcomes_ndcg_lead{record="last_run", bound="high"}) < 0
          labels:
            severity: warning
          annotations:
            summary: The published lists of {{ $labels.pipeline }} did worse than trending, by more than chance explains.
            runbook_url: docs/monitoring.md#mccrlistslosttotrending

        - alert: MccrManyRowsRejected
          expr: max by (pipeline) (mccr_input_rejected_rows{record="last_run"} / mccr_input_rows) > 0.01
          labels:
            severity: warning
          annotations:
            summary: The last run of {{ $labels.pipeline }} rejected {{ $value | humanizePercentage }} of its rows.
            runbook_url: docs/monitoring.md#mccrmanyrowsrejected

        - alert: MccrNoNewRatings
          expr: max by (pipeline) (mccr_check_value{record="last_run", check="new_ratings"}) == 0
          labels:
            severity: warning
          annotations:
            summary: The last run of {{ $labels.pipeline }} found no new rating in its input.
            runbook_url: docs/monitoring.md#mccrnonewratings
