"""`gemmate bench`: a file for each command."""

import typer

from gemmate.cli.bench import (
    allreduce,
    everything,
    gemm,
    loader,
    model,
    pipeline,
    scaling,
    study,
    sync,
)

app = typer.Typer(help="Time gemmate beside its peers.", rich_markup_mode=None)
app.command("all")(everything.everything)
app.command()(gemm.gemm)
app.command()(scaling.scaling)
app.command()(allreduce.allreduce)
app.command()(loader.loader)
app.command()(model.model)
app.command()(sync.sync)
app.command()(pipeline.pipeline)
app.command()(study.study)
