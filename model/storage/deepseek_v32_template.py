"""A chat template for DeepSeek-V3.2, which ships a Python encoder in place of one."""

import ast
import json
from pathlib import Path

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.model_files import ModelFiles

ENCODER = "encoding/encoding_dsv32.py"
_PLACEHOLDERS = {
    "{dsml_token}": "｜DSML｜",
    "{thinking_start_token}": "<think>",
    "{thinking_end_token}": "</think>",
}


def chat_template(files: ModelFiles) -> str:
    """Return the template.

    The instructions around a list of tools are read out of the model's encoder, which is never run.
    """
    template = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
    encoder = files.find(ENCODER)
    instructions = _string_constant(encoder, "TOOLS_SYSTEM_TEMPLATE") if encoder else ""
    for placeholder, text in _PLACEHOLDERS.items():
        instructions = instructions.replace(placeholder, text)
    before, found, after = instructions.partition("{tool_schemas}")
    if not found:
        return template
    return (
        f"{{% set before_tools, after_tools = {json.dumps([before, after], ensure_ascii=False)} %}}{template}"
    )


def is_v32_template(template: object) -> bool:
    return isinstance(template, str) and "{#- DeepSeek-V3.2's chat format." in template


def _string_constant(path: Path, name: str) -> str:
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=found)], value=ast.Constant(value=str(text)))
                | ast.AnnAssign(target=ast.Name(id=found), value=ast.Constant(value=str(text)))
            ) if found == name:
                return text
    return ""
