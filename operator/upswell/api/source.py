"""One entry of metricsSources: where a metric is read, and how much of it one pod should carry."""

import enum
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator
from pydantic.alias_generators import to_camel

from upswell.api.draft import without_nulls
from upswell.api.fields import ApiMetric, Model, Port, TargetValue, Text, UrlPath, like
from upswell.api.metric import MetricSelector

_ENDPOINT = re.compile(
    r"(?:(?P<scheme>https?)://)?"
    r"(?P<authority>(?:[A-Za-z0-9][A-Za-z0-9._-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\])(?::(?P<port>[0-9]{1,5}))?)"
    r"(?P<path>/[!-~]*)?"
)
_LONGEST_QUERY = 4096

CONCURRENCY, RPS = MetricSelector("concurrency"), MetricSelector("rps")
CPU, MEMORY = MetricSelector("cpu"), MetricSelector("memory")


class SourceType(enum.StrEnum):
    POD = "pod"
    EXTERNAL = "external"
    RESOURCE = "resource"
    CUSTOM = "custom"
    PROMETHEUS = "prometheus"
    ACTIVATOR = "activator"


class TargetType(enum.StrEnum):
    AVERAGE_VALUE = "AverageValue"
    UTILIZATION = "Utilization"


_ADDRESS = ("protocol_type", "endpoint", "port", "path")
_OWN_FIELDS = {"query": SourceType.PROMETHEUS, "secret_ref": SourceType.PROMETHEUS, "target_type": SourceType.RESOURCE}


class Page(NamedTuple):
    """Where a source reads. Sources with the same Page share each scrape."""

    type: SourceType
    protocol: str
    endpoint: str | None
    port: int | str | None
    path: str
    query: str | None = None
    target_type: TargetType = TargetType.AVERAGE_VALUE

    @property
    def is_scraped(self) -> bool:
        return self.type is SourceType.POD or (self.type is SourceType.EXTERNAL and self.endpoint is not None)

    @property
    def is_per_pod(self) -> bool:
        return self.type in (SourceType.POD, SourceType.RESOURCE, SourceType.CUSTOM)

    @property
    def can_wake(self) -> bool:
        """Whether it can show load while the target has no pods."""
        return self.type in (SourceType.EXTERNAL, SourceType.PROMETHEUS)


class MetricKey(NamedTuple):
    """Within one PodAutoscaler, each key has its own Scaler."""

    page: Page
    metric: MetricSelector


class SecretRef(Model):
    name: Annotated[Text, like(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "prometheus-login, a Secret in this namespace")]


def _query(text: str) -> str:
    if not text.strip() or len(text) > _LONGEST_QUERY:
        raise ValueError(f"must be PromQL of 1 to {_LONGEST_QUERY} characters")
    return text


class Source(Model):
    metric_source_type: SourceType = SourceType.POD
    protocol_type: Literal["http", "https"] = "http"
    endpoint: Text | None = None
    port: Port | None = None
    path: UrlPath = "/metrics"
    query: Annotated[Text, AfterValidator(_query)] | None = None
    secret_ref: SecretRef | None = None
    target_metric: ApiMetric
    target_type: TargetType = TargetType.AVERAGE_VALUE
    target_value: TargetValue

    @property
    def key(self) -> MetricKey:
        where = self.metric_source_type, self.protocol_type, self.endpoint, self.port, self.path
        return MetricKey(Page(*where, self.query, self.target_type), self.target_metric)

    @model_serializer(mode="wrap")
    def _without_unused_defaults(self, serialize: SerializerFunctionWrapHandler) -> Any:
        unused = [name for name, owner in _OWN_FIELDS.items() if owner is not self.metric_source_type]
        unused += () if self.endpoint or self.port else _ADDRESS
        return {name: value for name, value in serialize(self).items() if name not in map(to_camel, unused)}

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = _split_url(without_nulls(data))
        kind, metric = data.get("metricSourceType"), data.get("targetMetric")
        if kind == SourceType.PROMETHEUS:
            return {"path": "/", "targetMetric": "query"} | data
        if kind == SourceType.RESOURCE and isinstance(metric, str):
            return data | {"targetMetric": metric.lower()}
        return data

    @field_validator("metric_source_type", mode="before")
    @classmethod
    def _alias(cls, value: object) -> object:
        return SourceType.EXTERNAL if value == "domain" else value

    @field_validator("endpoint")
    @classmethod
    def _host_and_port(cls, endpoint: str) -> str:
        url = _ENDPOINT.fullmatch(endpoint)
        if url is None or not 0 < int(url["port"] or 80) < 65536:
            # The text is not repeated: it may hold a password.
            raise ValueError("must be host, host:port or an http(s) URL, with no user name or password")
        return endpoint

    @model_validator(mode="after")
    def _fields_suit_the_type(self) -> Self:
        kind, metric = self.metric_source_type, self.target_metric
        for field, owner in _OWN_FIELDS.items():
            if field in self.model_fields_set and kind is not owner:
                raise ValueError(f"only a {owner} source has {to_camel(field)}; remove it, or set metricSourceType")
        self._check_address()
        if kind is SourceType.ACTIVATOR and metric not in (CONCURRENCY, RPS):
            raise ValueError("an activator source's targetMetric is concurrency or rps")
        if kind is SourceType.RESOURCE and metric not in (CPU, MEMORY):
            raise ValueError("a resource source's targetMetric is cpu or memory")
        if self.key.page.is_scraped and not metric.fits_a_page:
            raise ValueError("targetMetric is not a metric that a page can hold: use letters, digits, _ and : in names")
        if not (self.endpoint or self.port or metric.fits_a_label_selector):
            raise ValueError("targetMetric's label values must be Kubernetes label values, for a metrics API")
        return self

    def _check_address(self) -> None:
        kind = self.metric_source_type
        if kind is SourceType.POD:
            if self.endpoint is not None:
                raise ValueError("a pod source has no endpoint; remove it, or set metricSourceType: external")
            if self.port is None:
                raise ValueError("a pod source needs port: a number, or a container port's name")
        elif kind is SourceType.PROMETHEUS and not (self.endpoint and self.query):
            raise ValueError("a prometheus source needs endpoint, such as prometheus.monitoring.svc:9090, and query")
        elif kind is SourceType.EXTERNAL and not self.endpoint and self.model_fields_set & {*_ADDRESS}:
            raise ValueError(
                "an external source needs endpoint, such as queue.default.svc:8080, to have a path or port"
            )
        elif kind in (SourceType.EXTERNAL, SourceType.PROMETHEUS):
            if self.port is not None:
                raise ValueError("this kind of source has no port; write it in endpoint, as host:port")
        elif self.model_fields_set & {*_ADDRESS}:
            raise ValueError("this kind of source has no endpoint, port, path or protocolType; remove them")


def _split_url(data: dict[str, Any]) -> dict[str, Any]:
    """An endpoint may be a whole URL."""
    endpoint = data.get("endpoint")
    url = _ENDPOINT.fullmatch(endpoint) if isinstance(endpoint, str) else None
    if url is None:
        return data
    parts = {"protocolType": url["scheme"], "path": url["path"] if url["path"] != "/" else None}
    for field, value in parts.items():
        if value and data.get(field) not in (None, value, value.removeprefix("/")):
            raise ValueError(f"endpoint and {field} disagree; remove one of them")
    return data | {field: value for field, value in parts.items() if value} | {"endpoint": url["authority"]}
