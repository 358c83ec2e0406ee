from support.adapters import database_url  # noqa: F401
