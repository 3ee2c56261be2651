"""The `monitoring` section."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from mccr_dist.config.base import Section


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class MonitoringSettings(Section):
    """Prometheus metrics. Nothing is served or pushed unless `port` or `pushgateway` is set."""

    pipeline: str = Field(default="default", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")
    """The `pipeline` label of every metric. Give each output its own, and keep it from night to night."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """Serve `/metrics` on this port of the driver while the job runs."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that `/metrics` listens on. `0.0.0.0` lets other machines read it, with no authentication."""
    pushgateway: str | None = None
    """The URL of a Pushgateway that gets the final metrics. For basic authentication, set
    `MCCR_PUSHGATEWAY_USERNAME` and `MCCR_PUSHGATEWAY_PASSWORD`."""
    push_seconds: float = Field(default=15, gt=0)
    """The longest that a job waits for the Pushgateway when it ends."""

    @field_validator("pushgateway")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if "@" in url or "?" in url:
            raise ValueError(
                "must not hold credentials or a query; set MCCR_PUSHGATEWAY_USERNAME and MCCR_PUSHGATEWAY_PASSWORD"
            )
        if not is_http_url(url):
            raise ValueError("must be a URL such as http://pushgateway:9091")
        return url.rstrip("/")
