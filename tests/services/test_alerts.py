import subprocess

import yaml

from mccr_dist.config.monitoring import MonitoringSettings
from mccr_dist.monitoring.prometheus import exporter
from tests.monitoring.whole_run import EVENTS, scrape
from tests.services.prometheus import SHIPPED
from tests.services.servers import free_port, program


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_every_alert_fires_and_then_clears():
    code, output = promtool("test", "rules", SHIPPED / "alerts_test.yml")
    assert code == 0, output

    cleared = set()
    for test in yaml.safe_load((SHIPPED / "alerts_test.yml").read_text())["tests"]:
        fired = set()
        for moment in test["alert_rule_test"]:
            if moment["exp_alerts"]:
                fired.add(moment["alertname"])
            else:
                cleared |= fired & {moment["alertname"]}
    (group,) = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    assert cleared == {rule["alert"] for rule in group["rules"]}


def test_the_metrics_follow_the_naming_conventions():
    port = free_port()
    with exporter(MonitoringSettings(port=port)) as emit:
        for event in EVENTS:
            emit(event)
        assert promtool("check", "metrics", text=scrape(port)) == (0, "")
