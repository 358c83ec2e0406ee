"""Every command, by what people come to do. Each is imported only when it is asked for."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

_PANELS = {
    "Get started": {
        "demo": "demo:demo",
        "chat": "chat.command:chat",
        "import": "importing:import_files",
    },
    "Find and read": {
        "list": "browsing:list_sessions",
        "search": "browsing:search",
        "show": "browsing:show",
        "status": "browsing:status",
        "export": "exporting:export",
        "serve": "serving:serve",
        "work": "work:app",
    },
    "Change a session": {
        "new": "changing:new",
        "append": "changing:append",
        "resolve": "changing:resolve",
        "compact": "changing:compact",
        "fork": "changing:fork",
        "archive": "changing:archive",
    },
    "Keep what matters": {
        "remember": "remembering:remember",
        "knowledge": "remembering:knowledge",
        "brief": "remembering:brief",
        "handoff": "remembering:handoff",
        "end": "remembering:end",
        "notes": "remembering:notes",
    },
    "Audit": {
        "events": "auditing:events",
        "calls": "auditing:calls",
        "diff": "auditing:diff",
        "verify": "auditing:verify",
        "recover": "operating:recover",
    },
    "Look after a store": {
        "erase": "erasing:erase",
        "copy": "operating:copy",
        "health": "operating:health",
        "project": "operating:project",
        "migrate": "migrating:migrate",
        "rebuild": "operating:rebuild",
    },
    "Connect an agent": {"mcp": "serving_mcp:mcp", "hook": "hooks:app"},
}
_PANEL_OF = {name: panel for panel, commands in _PANELS.items() for name in commands}


class _Commands(Mapping[str, Any]):
    def __iter__(self) -> Iterator[str]:
        return iter(_PANEL_OF)

    def __len__(self) -> int:
        return len(_PANEL_OF)

    def __getitem__(self, name: str) -> Any:
        panel = _PANEL_OF[name]
        module, attribute = _PANELS[panel][name].split(":")
        found, holder = getattr(import_module(f"{__package__}.{module}"), attribute), typer.Typer()
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=name, rich_help_panel=panel)
        else:
            holder.command(name, rich_help_panel=panel)(found)
        return typer.main.get_group(holder).commands[name]


class LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _Commands()
        super().__init__(**options)
