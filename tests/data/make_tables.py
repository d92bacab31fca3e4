"""Writes tables/: columns whose types have no plain form in JSON."""

from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet

FOLDER = Path(__file__).parent / "tables"
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TOOL = {"name": datasets.Value("string"), "properties": datasets.Json()}
FEATURES = {"messages": datasets.List(datasets.Json()), "tools": datasets.List(TOOL)}

if __name__ == "__main__":
    row = {"messages": CHAT, "tools": [{"name": "f", "properties": {"x": {"type": "integer"}}}]}
    rows = datasets.Dataset.from_list([row], features=datasets.Features(FEATURES))
    rows.to_parquet(FOLDER / "json.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": [b"hi"]}), FOLDER / "bytes.parquet")
