"""The flags that several commands have."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from p2psync._cli.arguments import read_each
from p2psync._options import NodeOptions

Json = Annotated[bool, Option("--json", help="Print the result as one line of JSON.")]
Announce = Annotated[
    list[str] | None,
    Option(
        metavar="HOST[:PORT]",
        help="An address at which peers reach this machine. The port is that of --listen by default. May be repeated.",
    ),
]
Listen = Annotated[
    str | None,
    Option(metavar="[HOST:]PORT", help="Where to listen. Default: every interface, on the announced or a free port."),
]
Identity = Annotated[
    Path | None, Option(metavar="FILE", help="Keep the keys in this file, so that the ticket survives a restart.")
]
UploadLimit = Annotated[str | None, Option(metavar="RATE", help="Send at most this fast, such as 10MB or 80Mbit.")]
DownloadLimit = Annotated[str | None, Option(metavar="RATE", help="Receive at most this fast, such as 10MB or 80Mbit.")]
Ssh = Annotated[
    str | None, Option("--ssh", "-e", metavar="COMMAND", help="What to run in place of ssh, such as 'ssh -p 2222'.")
]
RemoteCommand = Annotated[
    str | None,
    Option(metavar="COMMAND", help="How to run p2psync on the other machine, such as ~/venv/bin/p2psync."),
]
Relays = Annotated[
    list[str] | None,
    Option("--relay", metavar="TICKET", help="From `p2psync relay`. May be repeated."),
]
PortMapping = Annotated[bool, Option("--port-mapping", help="Ask the router to forward the port while this runs.")]
Base = Annotated[
    list[str] | None,
    Option(
        metavar="MODEL",
        help="Move only the differences from a model that both sides have: a path, or a name in the Hugging Face "
        "cache. May be repeated.",
    ),
]
Compression = Annotated[
    Literal["auto", "on", "off"], Option(help="With auto, only while the link is slower than the codec.")
]
NoReseed = Annotated[bool, Option("--no-reseed", help="Take no part in receivers feeding each other.")]

ANY_PORT = ":0"


def reached_by(listen: str | None, announce: list[str] | None, relay: list[str] | None, mapping: bool) -> NodeOptions:
    return {"listen": listen or "", "announce": announce, "relay": read_each(relay), "port_mapping": mapping}
