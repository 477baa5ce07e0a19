"""Any input gives rows or a clear error. The examples are seeded, so every run sees the same ones."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.sources.questions import read_questions
from eagle3_mla.data.sources.records import read_records
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.chats import SMALL_TEMPLATES, Masks
from tests.fixtures.row_files import FILES, as_csv, read

seeded = settings(
    max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
KEYWORDS = (
    "messages conversations role from content value text type user assistant tool system tool_calls function "
    "name arguments parameters tools prompt completion instruction input output turns input_ids loss_mask "
    "request response choices message delta contents parts tool_use tool_result function_call_output "
    "metadata body error candidates "
    "reasoning token_ids weight id <think> </think> <tool_call>{} <e> [{ \ud800"
)
WORDS = st.sampled_from(KEYWORDS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3) | inner.map(json.dumps)
    ),
    max_leaves=8,
)
MESSAGES = st.builds(
    lambda role, content, more: {"role": role, "content": content, **more},
    st.sampled_from(["user", "assistant", "tool", "system", "function_call"]),
    WORDS | VALUES,
    st.dictionaries(WORDS, VALUES, max_size=2),
)
ROWS = st.dictionaries(WORDS, VALUES | st.lists(MESSAGES, max_size=3), max_size=3) | st.lists(
    MESSAGES, max_size=5
)
MASKS = [Masks(name) for name in SMALL_TEMPLATES]


@seeded
@given(row=ROWS)
def test_any_row_gives_samples_or_a_reason(row):
    for masks in MASKS:
        try:
            samples = masks.encode(row).samples
        except BadRow as error:
            assert error.reason and str(error).isprintable()
        else:
            assert samples and all(len(s.tokens) == len(s.mask) and s.mask.any() for s in samples)


@seeded
@given(
    name=st.sampled_from(sorted(FILES)),
    start=st.floats(0, 1),
    length=st.integers(0, 9),
    noise=st.binary(max_size=4),
)
def test_any_damaged_file_gives_rows_or_names_itself(tmp_path, name, start, length, noise):
    content = FILES[name] if isinstance(FILES[name], bytes) else FILES[name].encode()
    position, path = int(start * len(content)), tmp_path / name
    path.write_bytes(content[:position] + noise + content[position + length :])
    for read_all in (read_rows, lambda path: read_questions(str(path))):
        try:
            read_all(path)
        except UserError as error:
            assert name in str(error)


def read_rows(path):
    for record in read_records(path, RowFormat()):
        with suppress(BadRow):
            record.row()


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r") | st.sampled_from('"\\[]{},;\n'))
WRITERS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "a.csv": as_csv,
}


@pytest.mark.parametrize("name", WRITERS)
@settings(seeded, max_examples=50)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=4), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
)
def test_any_text_is_read_back_as_it_was_written(tmp_path, name, texts, encoding):
    content = WRITERS[name]([{"question": f"Q{text}", "answer": "A"} for text in texts]).encode(encoding)
    assert [outcome for _, outcome in read(tmp_path, name, content)] == [(f"Q{text}", "A") for text in texts]
