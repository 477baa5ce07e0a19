"""What a recipe names, opened once and shared by the stages."""

from functools import cached_property
from typing import TYPE_CHECKING

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.loading import image_reader, load_encoder
from eagle3_mla.data.images.reader import FileNumber, ImageReader, Origin
from eagle3_mla.data.sources.finding import SourceFiles, find_sources
from eagle3_mla.model.storage.config_json import config_json
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import Tokenizer, stop_tokens
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe
from eagle3_mla.revision import record_commit, recorded_commits

if TYPE_CHECKING:
    from eagle3_mla.model.target.checkpoint import ModelWeights


class RunInputs:
    """A run's target, tokenizer and data.

    Each is opened at its first use, so that a stage that does not run the target needs no torch.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @cached_property
    def sources(self) -> list[SourceFiles]:
        return find_sources(self.recipe.data)

    @cached_property
    def encoder(self) -> RowEncoder:
        return load_encoder(self.recipe)

    @cached_property
    def images(self) -> ImageReader:
        return image_reader(self.encoder, self.recipe.data, self.recipe.images_dir)

    @property
    def origins(self) -> dict[FileNumber, Origin]:
        """The origin of the rows of each data file."""
        found = (origin for source in self.sources for origin in source.origins.values())
        return {origin.file: origin for origin in found if origin.file}

    @property
    def tokenizer(self) -> Tokenizer:
        """The target's tokenizer, with the recipe's chat template."""
        return self.encoder.template.tokenizer

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        return stop_tokens(TargetSpec.of_recipe(self.recipe).source, self.tokenizer)

    @cached_property
    def target(self) -> "ModelWeights":
        """The target. Opening it reads only its config."""
        return TargetSpec.of_recipe(self.recipe).open(config_only=True)

    def pin_commit(self) -> None:
        """Record the commit of a target on the Hub, if this is the run's first launch with it."""
        recipe = self.recipe
        source = TargetSpec.of_recipe(recipe).source
        files = self.target.files if "target" in vars(self) else ModelFiles(source)
        if not files.folder and recipe.target.asked not in recorded_commits(recipe.commits_dir):
            config_json(files)  # the first file that is found settles the commit
            if files.revision:
                record_commit(recipe.commits_dir, recipe.target.asked, files.revision)
