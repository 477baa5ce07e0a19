"""The `data` section."""

import json
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from eagle3_mla.recipe.section import Count, Natural, NonNegative, Positive, Section, Share
from eagle3_mla.recipe.server import KEY_FROM_ENVIRONMENT, ServerSettings

Role = Literal["system", "user", "assistant", "tool"]
SourceRole = Literal["path", "replay", "eval_path"]  # the key of `data` that lists a source


def _typed(value: Any) -> Any:
    """Turn text that spells a boolean or a number into one: to a template, the text `false` is true."""
    if isinstance(value, dict):
        return {key: _typed(entry) for key, entry in value.items()}
    try:
        typed = json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value
    return typed if isinstance(typed, bool | int | float) else value


def _switch(value: Any) -> Any:
    """Parse a switch, so that `thinking=off` on the command line means what it means in YAML."""
    words = {"on": True, "yes": True, "off": False, "no": False}
    return words.get(value.lower(), _typed(value)) if isinstance(value, str) else _typed(value)


def _dates_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dates_as_text(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_dates_as_text, value))
    return value.isoformat() if isinstance(value, date) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _host(value: str) -> str:
    if not value or "/" in value or value.count(":") == 1:
        raise ValueError("takes the names of hosts, without a scheme, port or path")
    return value


Host = Annotated[str, AfterValidator(_host)]
Option = Annotated[JsonValue, BeforeValidator(_typed)]
Condition = Annotated[JsonValue, BeforeValidator(_dates_as_text)]
TemplateOption = Annotated[JsonValue, BeforeValidator(_switch)]


class Columns(Section):
    messages: str | None = None
    """The column that holds a list of messages."""
    prompt: str | None = None
    """The column that holds the user's text, or the messages before the answer."""
    answer: str | None = None
    """The column that holds the answer."""
    reasoning: str | None = None
    """The column, or the key in a message, that holds the reasoning before an answer."""
    system: str | None = None
    """The column that holds the system prompt."""
    tools: str | None = None
    """The column that holds the tool definitions."""
    text: str | None = None
    """The column that holds a conversation with the chat template already applied."""
    images: str | None = None
    """The column that holds the row's image, or a list of them."""
    role: str | None = None
    """The key in a message that names its speaker."""
    content: str | None = None
    """The key in a message that holds its text."""


class RowFormat(Section):
    config: str | None = None
    """The configuration of a Hub dataset."""
    split: str | None = None
    """The split of a Hub dataset (default: `train`), or of a folder whose paths name their split."""
    columns: Columns = Columns()
    """Where the parts of a row are, for rows that are not recognised without help."""
    speakers: dict[str, Role] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The role of each speaker name that is not recognised, as in `{claude: assistant}`."""


class Source(RowFormat):
    path: str
    """A file, a folder, a glob, a Hub dataset or `builtin:NAME`."""
    weight: Positive | None = None
    """This source's share of the rows, relative to the other weights. Without weights, all rows count
    alike."""
    name: Annotated[str, Field(min_length=1)] | None = None
    """What reports call this source. Default: the last part of its path."""
    where: dict[str, Condition] = {}  # noqa: RUF012
    """The filter for this source's rows. It replaces `data.where`."""


class RegenerateSettings(ServerSettings):
    section = "data.regenerate"

    backend: Literal["none", "local", "server"] = "none"
    """What writes new answers: nothing, the target in this process, or the server at `url`. If it is not
    given, `url` selects `server`, and `self_prompts` without a `url` selects `local`."""
    url: str | None = None
    """An OpenAI-compatible server, as in `http://127.0.0.1:8000/v1`."""
    max_new_tokens: Count = 2048
    """Tokens in one answer, reasoning included; a longer one is cut off."""
    temperature: NonNegative | None = None
    """0 is greedy. Default: each request's own, or else 0.6."""
    top_p: Annotated[Positive, Field(le=1)] | None = None
    """Sample from the likeliest tokens that hold this much probability. Default: each request's own, or
    else 1."""
    turns: Literal["auto", "last", "all"] = "auto"
    """The turns that get a new answer. `last` keeps the history as it is. `auto` is `last` for a logged
    request, and `all` for any other conversation."""
    self_prompts: Natural = 0
    """Prompts that the target writes for itself, besides those in `data.path`."""
    prompt_openings: tuple[str, ...] | None = None
    """First words for the `self_prompts`, drawn at random. Default: a list of English ones. `[]` gives
    none."""
    prompt_tokens: Count | None = None
    """Stop each of the `self_prompts` after this many tokens, and keep its whole sentences. By default, one
    that exceeds 256 tokens is drawn again."""
    record_features: bool = False
    """`local`: keep the target's states as it writes, so that capture need not run it again."""
    batch_size: Count = 32
    """Conversations that the `local` backend generates at once; fewer if memory is short."""
    concurrency: Count = 32
    """Requests in flight to the server."""
    skip_failed: bool = False
    """Drop a row that still fails after its retries. Otherwise it is left for the next launch."""
    extra_body: dict[str, Option] = {}  # noqa: RUF012
    """More fields for every request. A null value removes a field that the server refuses."""

    @property
    def usual_sampling(self) -> dict[str, float]:
        """The temperature and top-p of a request that has none of its own."""
        temperature = 0.6 if self.temperature is None else self.temperature
        return {"temperature": temperature, "top_p": self.top_p or 1.0}

    @model_validator(mode="before")
    @classmethod
    def _infer_backend(cls, given: Any) -> Any:
        if isinstance(given, dict) and "backend" not in given:
            if given.get("url"):
                return {**given, "backend": "server"}
            if given.get("self_prompts") not in (None, 0, "0"):
                return {**given, "backend": "local"}
        return given

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.backend == "server" and not (self.url or "").startswith(("http://", "https://")):
            raise ValueError("needs a url that starts with http:// or https://")
        if any(re.fullmatch("(x.)?api.?key|authorization", name.lower()) for name in self.extra_body):
            raise ValueError(KEY_FROM_ENVIRONMENT)
        if self.extra_body.get("chat_template_kwargs") is not None:
            raise ValueError("takes chat_template_kwargs from data.template_options, which the masks follow")
        return self


class DataSettings(RowFormat):
    path: str | tuple[str | Source, ...] = ()
    """The conversations: a file, a folder, a glob, a Hub dataset, or a list of such sources.
    `builtin:NAME` is a sample shipped with the package."""
    eval_path: str | tuple[str | Source, ...] | None = None
    """A fixed evaluation set, in the forms of `path`. It is held out whole, in place of the held-out rows of
    `path`, and rows that share a conversation with it are not trained on."""
    replay: str | tuple[str | Source, ...] | None = None
    """Earlier traffic to mix in, so that a fine-tune does not forget it, in the forms of `path`."""
    replay_share: Share = 0.5
    """The largest share of the training rows that may come from `replay`. Its held-out rows are all kept,
    even at 0."""
    where: dict[str, Condition] = {}  # noqa: RUF012
    """Keep only the rows of `path` whose fields have these values, as in
    `{model: kimi-*, status: [200, 201], created: ">= 2026-03-01"}`. It does not filter `replay` or
    `eval_path`."""
    copies: Literal["drop", "keep"] = "drop"
    """Whether to `drop` or `keep` a row that is an exact copy of an earlier one."""
    join_results: bool = True
    """Join the result files of a batch to its requests."""
    images: Literal["keep", "drop"] = "keep"
    """Whether to `keep` or `drop` rows with images. A target with no vision tower always drops them."""
    image_folders: Annotated[tuple[Path, ...], BeforeValidator(_listed)] = ()
    """Folders that may hold the rows' images, besides the data's own folder. A relative path is looked up in
    each of them."""
    image_hosts: Annotated[tuple[Host, ...], BeforeValidator(_listed)] = ()
    """The hosts from which images are fetched, as in `[cdn.example.com, "*.example.org"]`. A row that names
    any other is dropped."""
    max_rows: Count | None = None
    """Use only this many rows of `path`, drawn at random from all of them."""
    max_length: Count = 4096
    """The most tokens in a sample. A longer one is truncated."""
    held_out: Share = 0.02
    """The share of the conversations that is kept out of training, to measure acceptance. Unless it is 0, at
    least 16 conversations of each source are held out, or a quarter of a source that has 32 to 63. A smaller
    source has no minimum."""
    split_turns: Count = 1
    """A hash of a conversation's opening decides whether it is held out. This is the number of the user's
    turns in that opening."""
    max_dropped: Share = 0.2
    """Stop if more than this share of the rows cannot be used. A new run without regeneration also stops if
    `max_length` is not set, and its default would lose more than this share of the replies."""
    chat_template: str | None = None
    """A Jinja file to use in place of the target's own chat template."""
    template_options: dict[str, TemplateOption] = {}  # noqa: RUF012
    """Variables for the chat template, as in `{thinking: true}`. They override those of every row."""
    row_modes: bool = True
    """Render each row with the thinking mode and the template variables that it was served with. Otherwise
    only `template_options` and the template's defaults apply."""
    reasoning: Literal["auto", "keep"] = "auto"
    """What happens to reasoning if the chat template has no place for it: `auto` leaves it out, and `keep`
    writes it into the answer."""
    samples_per_conversation: Count = 4
    """The most samples to take from one row. It matters where the template rewrites earlier turns, so that
    each turn needs its own sample."""
    workers: Count | None = None
    """Processes that tokenize. Default: one for each core, or just one for a small input."""
    regenerate: RegenerateSettings = RegenerateSettings()
    """Replace the answers with the target's own."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not self.path and (self.regenerate.backend == "none" or not self.regenerate.self_prompts):
            raise ValueError("needs data.path, or data.regenerate.self_prompts to do without data")
        if (self.regenerate.prompt_tokens or 0) >= self.max_length:
            raise ValueError("needs a regenerate.prompt_tokens below max_length, or no answer would fit")
        for role, sources in self.sources_by_role.items():
            if role == "eval_path" and any(source.weight for source in sources):
                raise ValueError("takes no weights in eval_path, which is used whole")
            if len({source.weight is None for source in sources}) > 1:
                raise ValueError(f"needs a weight for every source or for none in {role}")
        names = ["self_prompts", *(source.name for source in self.sources if source.name)]
        if len(set(names)) < len(names):
            raise ValueError(f"has two sources named {max(names, key=names.count)!r}")
        return self

    @property
    def sources(self) -> tuple[Source, ...]:
        """The sources of `path`, then of `replay`, then of `eval_path`."""
        return tuple(source for sources in self.sources_by_role.values() for source in sources)

    @property
    def sources_by_role(self) -> dict[SourceRole, tuple[Source, ...]]:
        return {role: self._sources(role) for role in get_args(SourceRole)}

    def _sources(self, role: SourceRole) -> tuple[Source, ...]:
        """Return a role's sources.

        Each inherits this section's reading settings where it has none of its own.
        """
        given = getattr(self, role) or ()
        entries = (given,) if isinstance(given, str) else given
        sources = [Source(path=entry) if isinstance(entry, str) else entry for entry in entries if entry]
        shared = {name: getattr(self, name) for name in RowFormat.model_fields}
        if role == "path":
            shared["where"] = self.where
        return tuple(
            source.model_copy(update={k: v for k, v in shared.items() if k not in source.model_fields_set})
            for source in sources
        )
