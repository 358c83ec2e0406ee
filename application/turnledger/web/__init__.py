"""The audit viewer. Its pages read through the public API, and hold no rules."""

from turnledger import MissingExtra

try:
    import jinja2  # noqa: F401
    import markdown_it  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as missing:
    raise MissingExtra(f"The viewer needs {missing.name}", extra="web") from None
