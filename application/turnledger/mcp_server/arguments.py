"""The arguments that several tools take."""

from typing import Annotated

from pydantic import Field

PROJECT = "cwd"
"""The label that names a session's project. Imports of coding agents' sessions set it too."""

Name = Annotated[str, Field(min_length=1, max_length=256)]
Prose = Annotated[str, Field(max_length=4000)]
Cursor = Annotated[
    str | None,
    Field(
        max_length=4000,
        description="The next_cursor of the last result. Keep the other arguments the same.",
    ),
]
Limit = Annotated[int, Field(ge=1, le=100, description="The most to return. Fewer may fit.")]
ThisProject = Annotated[
    bool, Field(description="Only sessions of the project that this server was started for.")
]


def in_project(project: str, wanted: bool) -> dict[str, str]:
    return {PROJECT: project} if wanted else {}
