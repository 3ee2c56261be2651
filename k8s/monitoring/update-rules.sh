#!/bin/sh
# Rewrites prometheusrule.yaml from cluster/prometheus/alerts.yml, which Kustomize cannot include.
set -eu
cd "$(dirname "$0")"
{
  cat <<'HEADER'
# Written by update-rules.sh from cluster/prometheus/alerts.yml. Edit that file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mccr
spec:
HEADER
  sed -e '/^#/d' -e 's/^./  &/' ../../cluster/prometheus/alerts.yml
} >prometheusrule.yaml
