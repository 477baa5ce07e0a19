"""The `hub` section."""

import re
from typing import Annotated

from pydantic import AfterValidator

from eagle3_mla.recipe.section import Section

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def _check_name(name: str) -> str:
    if not HUB_NAME.fullmatch(name):
        raise ValueError("needs a Hub name of the form ORG/NAME")
    return name


HubName = Annotated[str, AfterValidator(_check_name)]


class HubSettings(Section):
    repo: HubName | None = None
    """Push the finished head to this repository, as `ORG/NAME`. The token is `HF_TOKEN` or the login's."""
    private: bool = True
    """Create the repository as a private one, and refuse to push to one that is public."""
    dry_run: bool = False
    """Write the model card and list the files, but send nothing."""
    base_model: HubName | None = None
    """The target's Hub name for the model card, if `target.model` is a folder."""
    license: str | None = None
    """The licence in the card's metadata, as the Hub spells it: `mit`, `apache-2.0`."""
    allow_faults: bool = False
    """Push a head even if it fails `check`, as it does after an implausible capture. The card names the
    faults."""
    any_verdict: bool = False
    """Push a fine-tune even if its verdict against its starting head is not `better`."""
