"""The model families, by the value of `generative_model`."""

from worldmodel_rl.core.errors import make_unknown_name_error
from worldmodel_rl.models.family import ModelFamily
from worldmodel_rl.models.objects.family import OBJECT_FAMILY
from worldmodel_rl.models.pixels.family import PIXEL_FAMILY
from worldmodel_rl.models.vector_family import VECTOR_FAMILY

_FAMILIES = (
    VECTOR_FAMILY,
    OBJECT_FAMILY,
    PIXEL_FAMILY,
)
MODEL_FAMILIES = {name: family for family in _FAMILIES for name in family.model_names}


def get_model_family(generative_model: str) -> ModelFamily:
    """Returns the family of `generative_model`, and raises `UserError` if the name is unknown."""
    if generative_model not in MODEL_FAMILIES:
        raise make_unknown_name_error("generative_model", generative_model, MODEL_FAMILIES)
    return MODEL_FAMILIES[generative_model]


def get_ignored_settings(generative_model: str) -> set[str]:
    """Returns the settings that another family reads and that the family of `generative_model` does not."""
    family_specific = {name for family in _FAMILIES for name in family.settings}
    return family_specific - set(get_model_family(generative_model).settings)
