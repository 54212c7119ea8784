"""Checking a value against a JSON Schema that a cell gave."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from addenda._util.callbacks import do_nothing
from addenda.context._api import Data, to_plain

_MOST_CHARS = 20_000
_MOST_REFERENCES = 100_000  # that are followed for one value, since a few can stand for billions


class JsonSchema:
    """It can stand where a `Checker` does. The model wrote it, and it is checked on the host.

    So nothing is fetched for a `$ref`, and `pattern` is not checked: a regex can take for ever.
    """

    takes_text = False

    def __init__(self, schema: Data) -> None:
        import jsonschema

        self._schema = to_plain(schema, "schema")
        if len(text := json.dumps(self._schema)) > _MOST_CHARS or '"patternProperties"' in text:
            raise ValueError(
                f"a schema has up to {_MOST_CHARS:,} characters, and no patternProperties"
            )
        try:
            jsonschema.Draft202012Validator.check_schema(self._schema, format_checker=None)
        except jsonschema.SchemaError as error:
            raise ValueError(f"schema is not a JSON Schema: {error.message:.300}") from None

    def schema(self) -> Data:
        return dict(self._schema)

    def check(self, value: Any, name: str) -> Any:
        """`value` as plain data, or a `TypeError`."""
        import jsonschema
        import referencing

        standard, followed = jsonschema.Draft202012Validator, itertools.count()

        def follow(*arguments: Any) -> Iterator[Any]:
            if next(followed) > _MOST_REFERENCES:
                raise RecursionError
            yield from standard.VALIDATORS["$ref"](*arguments)

        keywords = {"$ref": follow, "$dynamicRef": do_nothing, "pattern": do_nothing}
        schema = _without_dialects(self._schema)
        validator = jsonschema.validators.extend(standard, keywords)
        plain = to_plain(value, name)
        try:
            error = next(
                validator(schema, registry=referencing.Registry()).iter_errors(plain), None
            )
        except (RecursionError, referencing.exceptions.Unresolvable):
            raise TypeError("the schema has a $ref that cannot be followed") from None
        if error:
            path = "".join(f"[{key!r}]" for key in error.absolute_path)
            raise TypeError(f"{name}{path}: {error.message:.300}")
        return plain


def _without_dialects(node: Any) -> Any:
    """A `$schema` would bring the library's own validator back, with all of its keywords."""
    if isinstance(node, dict):
        return {key: _without_dialects(item) for key, item in node.items() if key != "$schema"}
    return [*map(_without_dialects, node)] if isinstance(node, list) else node
