"""The audit viewer. Its pages read through the public API, and hold no rules."""

from turnledger import Unsupported

try:
    import jinja2  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as missing:
    raise Unsupported(
        f"The viewer needs {missing.name}. Install it:  pip install 'turnledger[web]'"
    ) from None
