"""Files that would fill the memory if they were read whole."""

import gzip
import re
import subprocess
import sys
import zipfile

import pyarrow
import pyarrow.parquet
from backports import zstd

NAMES = ["a.json", "a.csv", "a.jsonl.gz", "a.csv.zst", "a.parquet", "a.arrow", "a.xlsx"]

# One process reads them all, with 2 GiB of memory, and 15 seconds of CPU time for each.
READER = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from grpo import InputError
from grpo.config.data import DataSettings
from grpo.data.sources import read_source

for name in sys.argv[1:]:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15, hard_limit))
    data = DataSettings(train=name)
    try:
        read_source(data.sources(False)[0], data, False)
    except InputError as error:
        print(error, flush=True)
"""


def write_bomb(path):
    if path.suffix == ".json":
        path.write_text('[{"prompt": "q", "a": [' + "[]," * 20_000_000 + "0]}]")
    elif path.suffix == ".csv":
        path.write_text("prompt\n" + '"a\n",' * 10_000_000)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(b'{"prompt": "q"}\n' * 10**6) * 300)
    elif path.suffix == ".zst":
        path.write_bytes(zstd.compress(b"x" * 10**7) * 1000)
    elif path.suffix == ".parquet":
        column = pyarrow.DictionaryArray.from_arrays([0] * 10**5, ["x" * 10**5])
        pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), path, store_schema=False)
    elif path.suffix == ".arrow":
        table = pyarrow.table({"prompt": pyarrow.DictionaryArray.from_arrays([0] * 10**5, ["x" * 10**5])})
        with pyarrow.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/worksheets/sheet1.xml", b"<c/>" * 10**7)


def test_an_oversized_file_is_refused_in_little_memory_and_time(tmp_path):
    paths = [tmp_path / name for name in NAMES]
    for path in paths:
        write_bomb(path)
    result = subprocess.run([sys.executable, "-c", READER, *paths], capture_output=True, text=True)
    for path in paths:
        refusal = rf"^{re.escape(str(path))}[, ].* over (its|the) limit"
        assert re.search(refusal, result.stdout, re.MULTILINE), (path.name, result.stdout, result.stderr)
