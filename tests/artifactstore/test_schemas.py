"""The published JSON Schemas are those of the types, and real files satisfy them."""

import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from artifactstore.schemas import write_schemas

PUBLISHED = Path(__file__).parents[2] / "docs" / "schemas"


def schemas_in(folder):
    return {file.name.partition(".")[0]: json.loads(file.read_text()) for file in folder.glob("*.schema.json")}


def test_the_published_schemas_are_current(tmp_path):
    write_schemas(tmp_path)

    assert schemas_in(PUBLISHED) == schemas_in(tmp_path), "run: python -m artifactstore.schemas docs/schemas"


def test_real_files_satisfy_them_and_a_misspelt_recipe_does_not(lab):
    document, schemas = lab.approved(gate={"max_delta_score": 0}), schemas_in(PUBLISHED)
    recipe = tomllib.loads((lab.folder / "artstore.toml").read_text())

    jsonschema.validate(recipe, schemas["recipe"])
    jsonschema.validate(json.loads(document.data), schemas["spec"])
    jsonschema.validate(json.loads(json.dumps(lab.store.eval(document).to_json())), schemas["result"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(recipe | {"limits": {"budgte": "1h"}}, schemas["recipe"])
