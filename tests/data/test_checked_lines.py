"""The log that holds answers and the index of shards."""

import json

import pytest

from eagle3_mla.data.checked_lines import CheckedLines, body_of

ENTRIES = [{"text": "é\n\u2028", "checksum-like": {"checksum": "0" * 16}}, {"number": 2}, {"list": [3]}]


@pytest.fixture
def log(tmp_path):
    log = CheckedLines(tmp_path / "log.jsonl")
    log.append(map(body_of, ENTRIES))
    return log


def entries(log):
    return [line.entry for line in log.valid_lines()]


def test_any_reader_of_json_lines_gets_the_entries_and_one_more_field(log):
    found = [json.loads(line) for line in log.path.read_bytes().split(b"\n")[:-1]]
    assert all(len(entry.pop("checksum")) == 16 for entry in found)
    assert found == entries(log) == ENTRIES


def test_a_flipped_bit_anywhere_loses_its_line_and_changes_no_other(log):
    whole = log.path.read_bytes()
    for place in range(len(whole) - 1):
        log.path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        found = entries(log)
        assert log.damage() and 1 <= len(found) < 3 and all(entry in ENTRIES for entry in found)


def test_a_line_that_a_kill_cut_short_is_no_damage_and_is_replaced_by_the_next(log):
    whole = log.path.read_bytes()
    for length in range(len(whole)):
        log.path.write_bytes(whole[:length])
        kept = ENTRIES[: whole[:length].count(b"\n")]
        assert entries(log) == kept and not log.damage()
        offset = log.append([body_of({"new": 1})])
        assert entries(log) == [*kept, {"new": 1}] and not log.damage()
        assert next(log.lines(offset)).entry == {"new": 1}


def test_the_lines_of_a_log_with_another_salt_are_invalid(log):
    assert not entries(CheckedLines(log.path, salt="another store"))
