"""The JSON schema of job files, for editors. `python -m offrl.pipeline.job_schema` prints it."""

import json
from typing import Any

from pydantic import TypeAdapter

from offrl.core.config.labels import BASE
from offrl.core.config.parts import LABEL
from offrl.core.config.selection import STRATEGIES
from offrl.pipeline.job import KINDS, AnyJob


def _or(field: dict[str, Any], *others: dict[str, Any]) -> None:
    own = {key: field.pop(key) for key in list(field) if key not in ("default", "title")}
    field["anyOf"] = [own, *others]


def job_schema() -> dict[str, Any]:
    """The checked types, and the short forms that a job file may use for them."""
    schema = TypeAdapter(AnyJob).json_schema()
    sections = schema["$defs"]
    for section in sections.values():
        section.pop("description", None)
        section["type"] = ["object"] if section.get("required") else ["object", "null"]
    keys = {name: section["properties"] for name, section in sections.items()}
    methods = keys["Job"]["methods"]
    kinds = methods["additionalProperties"]["discriminator"]["mapping"]
    methods["additionalProperties"] = {"anyOf": [{"$ref": ref} for ref in kinds.values()]}
    _or(methods, {"type": "array", "items": {"enum": [BASE, *KINDS]}}, {"type": "null"})
    _or(keys["Selection"]["methods"], {"type": "array", "items": {"enum": STRATEGIES}})
    _or(keys["Job"]["base"], {"const": "none"})
    _or(keys["Job"]["teacher"], {"type": "string"})
    _or(keys["Evaluate"]["models"]["patternProperties"][LABEL], {"type": "string"})
    for name in ("Writer", "Teacher", "Regeneration"):
        _or(keys[name]["endpoint"], {"type": "string"})
    _or(keys["Regeneration"]["reward"], {"const": "none"})
    _or(keys["Reward"]["kind"], {"type": "string"})
    _or(keys["Data"]["limit"], {"type": "integer", "minimum": 1})
    _or(keys["Data"]["agent"], {"type": ["string", "integer"]})
    _or(keys["Clean"]["mask"], keys["Clean"]["mask"]["items"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "An offrl job", **schema}


if __name__ == "__main__":
    print(json.dumps(job_schema(), sort_keys=True))
