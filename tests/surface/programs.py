"""The surface of the command line, the viewer and the MCP server."""

import asyncio
import enum

import typer.main


def command_line(app):
    return dict(_command("cli", typer.main.get_command(app)))


def _command(name, command):
    yield name, "command"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        place = parameter in arguments and [f"<{arguments.index(parameter) + 1}>"]
        for word in place or [*parameter.opts, *parameter.secondary_opts]:
            yield from _parameter(f"{name} {word}", parameter)
    for word, child in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", child)


def _parameter(name, parameter):
    is_flag, default = getattr(parameter, "is_flag", False), parameter.default
    form = "flag" if is_flag else "values" if parameter.multiple or parameter.nargs < 0 else "value"
    if parameter.required:
        form = f"required {form}"
    elif not is_flag and default is not None:
        form += f" = {default if isinstance(default, int | float) else repr(str(default))}"
    yield name, form
    if parameter.envvar:
        yield f"{name} from {parameter.envvar}", ""
    for choice in parameter.type_descriptor.choices or ():
        yield f"{name} {choice.value if isinstance(choice, enum.Enum) else choice}", ""


def viewer(paths):
    return {f"viewer GET {path}": "" for path in paths}


def mcp_tools(server):
    surface = {}
    for tool in asyncio.run(server.list_tools()):
        name = f"mcp {tool.name}"
        surface[name] = "tool"
        for path, field, is_required in _fields(tool.input_schema, tool.input_schema):
            default = "" if field.get("default") is None else f" = {field['default']!r}"
            options = list(_options(field, tool.input_schema))
            surface[f"{name} {path}"] = "required value" if is_required else f"value{default}"
            for option in options:
                for accepted in option.get("enum") or [option.get("type", "anything")]:
                    surface[f"{name} {path} takes {accepted}"] = ""
        for path, _, _ in _fields(tool.output_schema or {}, tool.output_schema):
            surface[f"{name} gives {path}"] = ""
    return surface


def _fields(schema, root, prefix=""):
    """Each property of a JSON schema, and of the objects within it."""
    for option in _options(schema, root):
        for name, field in option.get("properties", {}).items():
            yield prefix + name, field, name in option.get("required", ())
            yield from _fields(field, root, f"{prefix}{name}.")
        for inner in (option.get("items"), option.get("additionalProperties")):
            if isinstance(inner, dict):
                yield from _fields(inner, root, prefix)


def _options(schema, root):
    for option in schema.get("anyOf", [schema]):
        yield root["$defs"][option["$ref"].rpartition("/")[2]] if "$ref" in option else option
