"""`gemmate bench`: a file for each command."""

import typer

from gemmate.cli.bench import gemm, scaling

app = typer.Typer(help="Time gemmate beside its peers.", rich_markup_mode=None)
app.command()(gemm.gemm)
app.command()(scaling.scaling)
