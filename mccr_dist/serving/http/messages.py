"""The shapes of requests and replies, with their limits."""

from typing import Annotated, Any, Self

import pyarrow as pa
from fastapi.exceptions import RequestValidationError
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import QueryParams

from mccr_dist.store.id_types import as_text

MOST_ITEMS = 1000
MOST_IDS = 10_000
"""In a history, in `candidates` and in `exclude`."""
MOST_BODY_BYTES = 1 << 20
MOST_HEAD_BYTES = 1 << 16

Id = str | int


class Query(BaseModel):
    """The routes read their queries with this. FastAPI's own way would take longer than finding a stored list.

    An unknown parameter is refused: to pass over `exclude[]` would list what is in the cart.
    """

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def of(cls, query: QueryParams) -> Self:
        given = {key: query.getlist(key) if key in ("candidates", "exclude") else query[key] for key in query}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise RequestValidationError([one | {"loc": ("query", *one["loc"])} for one in error.errors()]) from None

    @classmethod
    def parameters(cls) -> list[dict[str, Any]]:
        """The route's, for OpenAPI."""
        fields = cls.model_json_schema()["properties"].items()
        path = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        return [path, *({"name": name, "in": "query", "schema": schema} for name, schema in fields)]


class LengthQuery(Query):
    n: int = Field(default=10, ge=1, le=MOST_ITEMS)


class ListQuery(LengthQuery):
    list_name: str | None = Field(default=None, alias="list", description="One of the job's named lists.")
    candidates: list[str] | None = Field(default=None, description="Only these may be listed. Commas separate ids.")
    exclude: list[str] | None = Field(default=None, description="These are not listed. Commas separate ids.")


class ListRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    history: Annotated[list[Any] | dict[str, Any], Field(max_length=MOST_IDS)] = Field(
        validation_alias=AliasChoices("history", "ratings"),
        description="Item ids, which count as likes; an object from item id to overall rating; or records with "
        "`item_id` and any of `overall`, the criteria and `time`, or with the columns of the job's input.",
    )
    n: int = Field(default=10, ge=1, le=MOST_ITEMS)
    list_name: str | None = Field(default=None, alias="list", description="One of the job's named lists.")
    candidates: list[Id] | None = Field(default=None, max_length=MOST_IDS, description="Only these may be listed.")
    exclude: list[Id] | None = Field(default=None, max_length=MOST_IDS, description="These are not listed.")


class Items(BaseModel):
    run: str = Field(description="The run that answered.")
    items: list[dict[str, Any]] = Field(description="A list's rows in order, with the columns of the stored lists.")


class Status(BaseModel):
    run: str
    following: bool = Field(description="False while storage is away, or the published run cannot be used.")


class Refusal(BaseModel):
    detail: str = Field(description="The cause.")
    run: str


def rows_of(table: pa.Table | pa.RecordBatch) -> list[dict[str, Any]]:
    """Ids of a type that JSON lacks come as the text by which they are asked for."""
    cells = [
        (as_text(column) if name.endswith("_id") and not _is_plain(column.type) else column).to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_dictionary(kind) or pa.types.is_integer(kind)
