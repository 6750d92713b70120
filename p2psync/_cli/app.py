"""The list of commands. Nothing that it imports may import torch: that takes seconds."""

from typing import Annotated

import typer
from typer import Option

from p2psync._cli import hosts
from p2psync._cli.commands import bench, copy, doctor, fetch, relay, run, serve

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # those tracebacks can show variables, and keys with them
)


def _print_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata  # a twentieth of any other command's start

        print("p2psync", importlib.metadata.version("p2psync"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Stream PyTorch checkpoints between peers: exact, encrypted, resumable and fast.

    Any TICKET may also be a file that holds it, - for standard input, or env:NAME for an environment variable.
    """


app.command(context_settings={"allow_extra_args": True})(copy.copy)
app.command(copy.FAR_END, hidden=True)(copy.far_end)
app.command()(serve.serve)
app.command()(fetch.fetch)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command(hosts.FAR_END, hidden=True)(run.far_end)
app.command()(relay.relay)
app.command()(doctor.doctor)
app.command()(bench.bench)
app.command(bench.FAR_END, hidden=True)(bench.far_end)
