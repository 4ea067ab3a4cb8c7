"""The ways of declaring flags that the commands share."""

from typing import Annotated, Any

import typer

Int = int | None
Float = float | None
Text = str | None
Texts = list[str] | None


def flag(metavar: str, text: str, default: object = None, **more: Any) -> Any:
    """Declare a flag. `default` is only shown, so a command can tell which flags were given."""
    shown = False if default is None else str(default)
    return typer.Option(metavar=metavar, help=text, show_default=shown, **more)


Url = Annotated[str, typer.Argument(metavar="URL", help="The server.")]
Key = Annotated[Text, flag("KEY", "The API key.", envvar="PDLOOP_API_KEY")]
