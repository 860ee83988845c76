"""Files as people save them."""

import gzip
import json

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

from grpo import InputError
from grpo.config.data import DataSettings
from grpo.data.sources import read_source
from grpo.data.tables import MAX_ROW_SIZE
from tests.support.runs import write_jsonl

pytestmark = pytest.mark.quick

ROWS = [
    {"prompt": 'Café; "naïve", €5?', "answer": "007"},
    {"prompt": "two\nlines", "answer": "1/2"},
    {"prompt": "sodium", "answer": "NA"},
]
CSV = 'prompt,answer\n"Café; ""naïve"", €5?",007\n"two\nlines",1/2\nsodium,NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(delimiter):
    return (
        CSV.replace('",0', f'"{delimiter}0')
        .replace('",1', f'"{delimiter}1')
        .replace("t,a", f"t{delimiter}a")
        .replace("m,N", f"m{delimiter}N")
    )


def cells(path, held_out=False, **settings):
    data = DataSettings(train=str(path), eval=str(path), **settings)
    return [row for table in read_source(data.sources(held_out)[0], data, held_out) for _, row in table.rows]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", json.dumps(ROWS, indent=1))])
def test_encodings_and_line_endings(tmp_path, name, text, newline, encoding):
    assert cells(saved(tmp_path, name, text.replace("\n", newline).encode(encoding))) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", delimited(";")),
        ("a.csv", delimited("\t")),
        ("a.csv", delimited(", ")),
        ("a.csv", "sep=;\n" + delimited(";")),
        ("A.TSV", delimited("\t")),
        ("a.csv", "\n" + CSV.replace("007\n", "007\n\n,\n  \n") + ",\n"),
        ("a.csv", "Questions, and answers; term 1\nPrompt\n\n" + CSV),
        ("a.csv", "My export;;\n;;\n" + delimited(";")),
        ("a.csv", ',prompt,answer,\n0,"Café; ""naïve"", €5?",007,\n1,"two\nlines",1/2,\n2,sodium,NA,\n'),
        ("a.csv", CSV.replace("sodium", "\ufeffprompt,answer\nsodium").rstrip()),
        ("a.jsonl", "\n" + JSONL.replace("}\n", "}\n  \n")),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", JSONL),
        ("a.json", json.dumps({"prompt": "Solve:", "data": ROWS})),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps({"test": ROWS[:1], "train": ROWS})),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("a.json", json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]})),
    ],
)
def test_other_ways_to_save_the_same_rows(tmp_path, name, text):
    assert cells(saved(tmp_path, name, text)) == ROWS


@pytest.mark.parametrize("inner", ["question,answer", "| Question | Answer |"])
def test_a_header_inside_a_cell_is_data(tmp_path, inner):
    rows = cells(saved(tmp_path, "a.csv", f'prompt,level\n"Use\n{inner}\nas a header",1\nlast,2'))
    assert [row["prompt"] for row in rows] == [f"Use\n{inner}\nas a header", "last"]


def test_a_title_and_a_total_are_mentioned(tmp_path, notes):
    cells(saved(tmp_path, "a.csv", f"Term 1\n{CSV}Total,"))
    assert ["on line 2" in notes[0], "line 7 looks like" in notes[1]] == [True, True]


def test_a_column_that_mixes_numbers_and_strings_loads_as_written(tmp_path):
    rows = [{"answer": answer} for answer in (5, "3/4", "007", 2.5, "2020-01-01", 10**30, None, "a\u2028b")]
    assert repr(cells(write_jsonl(tmp_path / "a[1].jsonl", rows))) == repr(rows)
    assert repr(cells(saved(tmp_path, "a.json", json.dumps(rows)))) == repr(rows)


def test_an_encoding_that_is_named_is_the_one_that_is_used(tmp_path, notes):
    path = saved(tmp_path, "a.csv", "prompt\nok\nСколько?\n".encode("cp1251"))
    with pytest.raises(InputError, match=r"line 3: not UTF-8.*data\.encoding"):
        cells(path, encoding="utf-8")
    assert cells(path, encoding="cp1251")[1] == {"prompt": "Сколько?"}
    assert not notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n{"prompt": "b"}', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", "[1]\n", "line 1: not an object"),
        ("a.jsonl", '{"a": 1}\n{"answer": 1, "answer": 2}', "line 2: the key 'answer' is given twice"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", '{"prompt": "é"}\n'.encode() + b'{"prompt": "\x81"}', "line 2: not "),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not JSON"),
        ("a.json", '[{"prompt": "a"}, 5]', "row 2: not an object"),
        ("a.json", '{"dev": [{"a": 1}], "val": [{"a": 1}]}', "split to one of: dev, val"),
        ("a.csv", CSV + "What is 1,000 + 1?,1001\n", "a.csv, line 6 has 3 cells"),
        ("a.csv", CSV + "no answer\n", "line 6 has 1 cells"),
        ("a.csv", "prompt,answer,\n1,000 + 1,1001\n", "line 2 has a cell beyond"),
        ("a.csv", 'prompt,answer\n"open,1\nb,2\n"c",3\n', "line 2: a cell's quotes"),
        ("a.tsv", 'prompt\tanswer\n"Who?\tBob\nHow long is 12"\t1 ft\n', "line 2: a quote there joins 2 rows"),
        ("a.csv", "prompt\nfirst\nProblem, solved\nlast, one", "line 3 has 2 cells"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "two columns are called 'answer'"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", b"PK\x03\x04", "a spreadsheet"),
        ("a.parquet", "text", "Parquet"),
        ("a.xlsx", "text", "Save it as"),
        ("a.xls", "text", "Save it as one of"),
        ("a.arrow", "text", "Cannot read"),
        ("a.jsonl.gz", JSONL, "Cannot read .* gzipped"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "Cannot read .* in full"),
        ("a.jsonl.zst", zstd.compress(JSONL.encode())[:-12], "Cannot read .* in full"),
        ("a.jsonl", gzip.compress(JSONL.encode(), mtime=0), "compressed, whatever its name says"),
        ("a.jsonl", None, "does not exist"),
        ("*.jsonl", None, "no file matches"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        cells(tmp_path / name if content is None else saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.jsonl", lambda: '{"a": 1}\n{"a": "' + "x" * MAX_ROW_SIZE + '"}', "line 2: the row is over the limit"),
        ("a.json", lambda: '[{"a": ["' + "x" * MAX_ROW_SIZE + '"]}]', "row 1: the row is over the limit"),
        ("a.csv", lambda: 'prompt\n"' + ("x" * 1023 + "\n") * 17_000 + '"', "line 2: the row is over the limit"),
        ("a.jsonl", lambda: '{"a": ' + "[" * 70 + "]" * 70 + "}", "line 1: the row is nested deeper"),
        ("a.jsonl", lambda: '{"a": ' + "[" * 10**6, "line 1: the row is nested deeper"),
        ("a.jsonl", lambda: "\n".join(f'{{"key{n}": 1}}' for n in range(2000)), "line 1001: over the limit of 1,000"),
    ],
)
def test_limits(tmp_path, name, make, message):
    with pytest.raises(InputError, match=message):
        cells(saved(tmp_path, name, make()))


def test_a_long_cell_is_well_within_them(tmp_path):
    assert cells(saved(tmp_path, "a.csv", "prompt,answer\n" + "x" * 10**6 + ",1"))[0]["answer"] == "1"


def test_a_pattern_reads_its_files_in_order_whatever_their_formats(tmp_path):
    (folder := tmp_path / "data [old]" / "deep").mkdir(parents=True)
    saved(folder, "2.csv", "prompt\nb")
    saved(folder, "1.jsonl", '{"prompt": "a"}')
    assert cells(folder.parent / "**" / "?.*") == [{"prompt": "a"}, {"prompt": "b"}]
    with pytest.raises(InputError, match="Name one, or a pattern"):
        cells(folder)


def test_parquet_and_saved_data_sets(tmp_path):
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    train.to_parquet(tmp_path / "a.parquet")
    train.with_format("numpy").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    assert cells(tmp_path / "a.parquet") == cells(tmp_path / "one") == cells(tmp_path / "both") == ROWS
    assert cells(tmp_path / "both", held_out=True) == ROWS[:1]
    with pytest.raises(InputError, match=r"data\.eval_split to one of: train, test"):
        cells(tmp_path / "both", held_out=True, eval_split="dev")


def test_a_data_set_repository_with_subsets_and_splits(tmp_path):
    """A hub data set's layout, read by the same call from a folder."""
    for split, rows in (("train", ROWS), ("test", ROWS[:1])):
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"{split}.parquet")
    files = "[{split: train, path: train.parquet}, {split: test, path: test.parquet}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- {{config_name: main, data_files: {files}}}\n---\n")
    assert cells(tmp_path, subset="main") == ROWS
    assert cells(tmp_path, held_out=True, subset="main") == ROWS[:1]
    with pytest.raises(InputError, match=r"data\.eval_split"):
        cells(tmp_path, held_out=True, subset="main", eval_split="dev")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("naïve", "½ + ¼", "What is £5 + £3?", "Perché è così", "São João", "5 m²")),
        ("Zoë’s", "cp1252"),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 1200])
def test_a_file_from_excel_is_read_with_a_note(tmp_path, text, encoding, rows_before, notes):
    before = ("How many apples are left? " * 40 + "\n") * rows_before
    path = saved(tmp_path, "a.csv", f"prompt\n{before}{text}\n".encode(encoding))
    assert cells(path)[-1] == {"prompt": text}
    assert [encoding in note and "data.encoding" in note for note in notes] == [True]


@pytest.mark.parametrize("name", ["notes, remarks, hints", "a|b|c|d", "it's"])
def test_a_header_may_hold_other_delimiters(tmp_path, name):
    rows = cells(saved(tmp_path, "a.csv", f"{name};prompt;answer\nx;q;1,5"))
    assert rows == [{name: "x", "prompt": "q", "answer": "1,5"}]


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("zst", zstd.compress)])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", json.dumps(ROWS))])
def test_a_compressed_file_is_read_like_the_plain_one(tmp_path, name, text, suffix, compress):
    data = text.encode("utf-16")
    assert cells(saved(tmp_path, f"{name}.{suffix}", compress(data[:20]) + compress(data[20:]))) == ROWS


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_an_arrow_file_of_either_kind(tmp_path, writer):
    table = pyarrow.Table.from_pylist(ROWS)
    with writer(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=2)
    assert cells(tmp_path / "a.arrow") == ROWS


def test_a_workbook_is_read_like_its_csv_file(tmp_path, notes):
    book = openpyxl.Workbook()
    rows = [["Term 1"], [], ["prompt", "answer"], *map(dict.values, ROWS), ["a", 12], ["b", 0.1 + 0.2], ["c"]]
    for row in rows:
        book.active.append(list(row))
    book.create_sheet("test").append(["prompt"])
    book["test"].append(["other"])
    book.save(tmp_path / "a.xlsx")
    numbers = [{"prompt": "a", "answer": "12"}, {"prompt": "b", "answer": "0.3"}, {"prompt": "c", "answer": None}]
    assert cells(tmp_path / "a.xlsx") == ROWS + numbers
    assert ["only the sheet Sheet" in notes[0], "on line 3" in notes[1]] == [True, True]
    assert cells(tmp_path / "a.xlsx", held_out=True) == [{"prompt": "other"}]


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["algebra", "geometry"], []),
        (["train_extra"], ["algebra", "geometry"]),
        (["problems"], ["heldout"]),
        (["data/train-00000-of-00002", "data/train-00001-of-00002"], ["data/test-00000-of-00001"]),
    ],
)
def test_a_folder_reads_every_file_or_names_those_that_it_leaves_out(tmp_path, read, left_out, notes):
    (tmp_path / "data").mkdir()
    for name in read + left_out:
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [name]}), tmp_path / f"{name}.parquet")
    assert [row["prompt"] for row in cells(tmp_path)] == read
    assert len(notes) == bool(left_out)
    assert all(f"{name}.parquet" in notes[0] for name in left_out)
    assert len(cells(tmp_path / "**" / "*.parquet")) == len(read + left_out)
    assert len(cells(tmp_path, train_split="train[:1]")) == 1


def test_a_json_file_of_many_values_loads_if_no_row_has_too_many(tmp_path):
    rows = [{"prompt": "," * 10**6}] * 5
    assert cells(saved(tmp_path, "a.json", json.dumps({"data": rows}))) == rows


def test_a_large_dictionary_of_categories_is_no_bomb(tmp_path):
    column = pyarrow.array([f"{n:01000}" for n in range(4000)]).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), tmp_path / "a.parquet")
    assert len(cells(tmp_path / "a.parquet")) == 4000
