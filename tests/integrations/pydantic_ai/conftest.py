from pydantic_ai import models

from support.adapters import database_url  # noqa: F401

models.ALLOW_MODEL_REQUESTS = False
