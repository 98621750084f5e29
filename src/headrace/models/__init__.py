"""One file for each family, in `families/`, written in the operations of `layers/`."""

from headrace.models.model import Model
from headrace.models.registry import build_model

__all__ = ["Model", "build_model"]
