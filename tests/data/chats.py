"""Conversations to test with, small templates that have the real ones' traps, and samples as text."""

import functools
import itertools
import json

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.conversations.row_shapes import read_row
from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.recipe.schema import Recipe
from tests.tiny import tiny_tokenizer

MARKERS = [
    *("<e>", "<s>", "<u>", "<a>", "<o>", "<m>", "<think>", "</think>"),
    *("<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"),
    *("<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|user|>", "<|assistant|>", "<|observation|>"),
]

SMALL_TEMPLATES = {
    # Like Kimi-K2: a default system message, names in the header, derived call ids, arguments encoded here.
    "plain": """
        {%- if tools %}<s>tools<m>{{ tools | tojson }}<e>{% endif %}
        {%- if messages[0].role != 'system' %}<s>system<m>Be good.<e>{% endif %}
        {%- for m in messages %}<{{ m.role[0] if m.role != 'tool' else 's' }}>{{ m.name or m.role }}<m>
          {%- if m.role == 'tool' %}{{ m.tool_call_id }}={% endif %}{{ m.content }}
          {%- for c in m.tool_calls %}[functions.{{ c.function.name }}:{{ loop.index0 }}
            {{- c.function.arguments | tojson }}]{% endfor %}<e>{{ '\n' }}
        {%- endfor %}{% if add_generation_prompt %}<a>assistant<m>{% endif %}""",
    # Like Kimi-K2.5: every answer's reasoning is erased, even the last, and a call is named by its id alone.
    "erasing": """
        {%- set off = thinking is defined and not thinking %}
        {%- for m in messages %}<{{ m.role[0] if m.role != 'tool' else 's' }}>
          {%- if m.role == 'assistant' %}
            {%- set later = messages[loop.index0:] | selectattr('role', 'eq', 'assistant') %}
            {%- set kept = not off and not later | rejectattr('tool_calls') | list %}
            {{- '<think>' }}{{ m.reasoning_content if kept }}</think>
          {%- elif m.role == 'tool' %}{{ m.tool_call_id }}={% endif %}{{ m.content }}
          {%- for c in m.tool_calls %}[{{ c.id }}{{ c.function.arguments }}]{% endfor %}<e>
        {%- endfor %}{% if add_generation_prompt %}<a><think>{{ '</think>' if off }}{% endif %}""",
    # Like R1: the prompt is no prefix of the turn, no header follows a result, system text moves to the
    # front, `tool_calls: []` loses the answer, and only text can be an argument or a content.
    "headerless": """<s>
        {%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
        {%- for m in messages %}
          {%- if m.role == 'user' %}{{ '<u>' + m.content }}
          {%- elif m.role == 'tool' %}<o>{{ m.content }}</o>
          {%- elif m.role == 'assistant' %}{{ '<a>' if loop.first or loop.previtem.role != 'tool' }}
            {%- if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ m.content if loop.first }}
              {{- '[' + c.function.name + c.function.arguments + ']' }}{% endfor %}
            {%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}<e>
          {%- endif %}
        {%- endfor %}
        {%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<a><think>\n' }}{% endif %}""",
    # Like GLM: nothing ends a turn, a user's turn erases reasoning, text is trimmed, arguments are objects.
    "endless": """
        {%- for m in messages %}
          {%- if m.role == 'assistant' %}<a>
            {%- if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}
              {{- '<think>' + m.reasoning_content | trim }}{% endif %}</think>{{ m.content | trim }}
            {%- for c in m.tool_calls %}[{{ c.function.name }}
              {%- for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}]{% endfor %}
          {%- else %}{{ {'user': '<u>', 'system': '<s>', 'tool': '<o>'}[m.role] }}{{ m.content }}{% endif %}
        {%- endfor %}
        {%- if add_generation_prompt %}<a>{{ '</think>' if enable_thinking is false else '<think>' }}
        {%- endif %}""",
    # Like V2: the header is ordinary text, and its space is the model's. It also refuses an odd start.
    "wordy": """
        {%- if messages[0].role == 'assistant' %}{{ raise_exception('The user speaks first') }}{% endif %}
        {%- for m in messages %}
          {%- if m.role == 'user' %}{{ 'Human: ' + m.content + '\n\n' }}
          {%- elif m.role == 'assistant' %}{{ 'Bot: ' + m.content }}<e>{% endif %}
        {%- endfor %}{% if add_generation_prompt %}Bot:{% endif %}""",
    # Like Kimi-K2-Thinking and GLM-4.5: the model opens the think block itself, with newlines around it.
    "self-opening": """
        {%- for m in messages %}<{{ m.role[0] }}>
          {%- if m.role == 'assistant' %}
            {{- '<think>\n' + (m.get('reasoning_content', '') if loop.last else '') + '\n</think>\n\n' }}
          {%- endif %}{{ m.content }}<e>
        {%- endfor %}{% if add_generation_prompt %}<a>{% endif %}""",
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(content, call_id):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def call(city, call_id):
    function = {"name": "sky", "arguments": json.dumps({"at": city})}
    return {"id": call_id, "type": "function", "function": function}


TOOLS = [{"type": "function", "function": {"name": "sky", "description": "The weather.", "parameters": {}}}]
TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
TWO_THOUGHTS = [
    *(user("Q1"), assistant("A1", reasoning_content="R1")),
    *(user("Q2"), assistant("A2", reasoning_content="R2")),
]
TOOL_TURNS = [
    user("Q1"),
    assistant("Wait.", tool_calls=[call("Oslo", "c1")]),
    result("rain", "c1"),
    assistant(None, tool_calls=[call("Rome", "c2")]),
    result("sun", "c2"),
    assistant("A1"),
]
SPELLINGS = [
    assistant("<think>R1</think>A1"),
    assistant("R1</think>A1"),
    *(assistant("A1", **{key: "R1"}) for key in ("reasoning_content", "reasoning", "thinking")),
    assistant("A1", thinking_content="R1"),
    assistant([{"type": "thinking", "thinking": "R1"}, {"type": "text", "text": "A1"}]),
]


@functools.cache
def tokenizer_with(template):
    tokenizer = tiny_tokenizer(SMALL_TEMPLATES.get(template, template), MARKERS)
    tokenizer.bos_token = "<｜begin▁of▁sentence｜>"
    return tokenizer


class Masks:
    """Rows in, text out."""

    def __init__(self, template, options=None, **settings):
        self.settings = DataSettings(path="unused", **settings)
        self.template = ChatTemplate(tokenizer_with(template), options)
        self.encoder = RowEncoder(self.template, self.settings, len(self.template.tokenizer))

    def encode(self, row):
        return self.encoder.encode(read_row(row, self.settings).content)

    def marked(self, row):
        """Each sample's text, with the supervised runs in «»."""
        return [marked(sample, self.template.tokenizer) for sample in self.encode(row).samples]

    def supervised(self, row):
        """The supervised runs of each sample."""
        return [
            [text for on, text in runs(s, self.template.tokenizer) if on] for s in self.encode(row).samples
        ]


def runs(sample, tokenizer):
    groups = itertools.groupby(zip(sample.tokens.tolist(), sample.mask, strict=True), lambda pair: pair[1])
    return [(on, tokenizer.decode([token for token, _ in run])) for on, run in groups]


def marked(sample, tokenizer):
    return "".join(f"«{text}»" if on else text for on, text in runs(sample, tokenizer))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def numbered(count, label="Q"):
    return [{"messages": [user(f"{label}{i}"), assistant(f"A{i}")]} for i in range(count)]


def recipe_for(folder, target, seed=0, **data):
    data = {key: str(value) if hasattr(value, "parent") else value for key, value in data.items()}
    return Recipe(output_dir=folder / "run", seed=seed, target={"model": str(target)}, data=data)
