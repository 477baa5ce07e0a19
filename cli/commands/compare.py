"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from eagle3_mla.cli.commands.application import JsonFile, RemoteCode, TargetName, new_app
from eagle3_mla.cli.commands.eval_accept import (
    ImageFolders,
    ImageHosts,
    ImageInputOption,
    ImageOptions,
    image_options_in,
    json_object,
)
from eagle3_mla.cli.pipeline.eval_request import check_files
from eagle3_mla.manifest import write_json

app = new_app()


@app.command()
def compare(
    heads: Annotated[
        list[str],
        Argument(metavar="A B...", help="Runs, heads or mtp. The others are compared with the first."),
    ],
    target: TargetName = None,
    features: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="Whose held-out samples to use. Default: the last run's. Repeatable."),
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Or decode the target's answers to these.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first samples or questions.")] = None,
    depth: Annotated[int | None, Option(help="Drafts in a round. Default: 3, or a block head's own.")] = None,
    temperature: Annotated[
        float | None,
        Option(help="Default: the serving temperature of --features, or of the last run."),
    ] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="With --prompts. Default: 96.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="With --prompts. Default: 8.")] = None,
    chat_template: Annotated[str | None, Option(metavar="FILE", help="With --prompts.")] = None,
    template_options: Annotated[str | None, Option(metavar="JSON", help="With --prompts.")] = None,
    image_input: ImageInputOption = None,
    image_options: ImageOptions = None,
    image_folders: ImageFolders = None,
    image_hosts: ImageHosts = None,
    trust_remote_code: RemoteCode = False,
    json_file: JsonFile = None,
) -> None:
    """Say whether a head is better than another, on the same text.

    Exits with 0 if every other head is better than the first, with 1 if all are worse, and otherwise with 3.
    Among several, `best` in the JSON file is the one to serve.
    """
    check_files(prompts, [json_file] if json_file else [])
    options = json_object(template_options)
    from eagle3_mla.cli.pipeline import evaluation

    result = evaluation.compare(
        *heads,
        target=target,
        features=features or (),
        prompts=prompts,
        limit=limit,
        depth=depth,
        temperature=temperature,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        chat_template=chat_template,
        template_options=options,
        trust_remote_code=trust_remote_code,
        image_input=image_input,
        image_options=image_options_in(image_options),
        image_folders=image_folders or (),
        image_hosts=image_hosts or (),
    )
    if json_file:
        write_json(json_file, result.as_json())
    raise typer.Exit(result.exit_status)
