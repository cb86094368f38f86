"""Any bytes give a batch or a clear refusal."""

import csv
import io
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nanhunt.batch import InputSpec, bind, read_entries
from nanhunt.errors import BadInput
from nanhunt.options import Options
from nanhunt.upload import open_upload
from tests.batch.files import WEIGHT, X, assert_same, load, npz, onnx_model, signature, torchscript, write, zipped
from tests.batch.test_readers import FORMS
from tests.batch.test_tables import SAVED_FORMS

SIGNATURES = [
    signature("x"),
    signature(InputSpec("x", np.dtype("f2"), (None, 3))),
    signature(InputSpec("x", np.dtype("i4")), InputSpec("a", np.dtype(bool), (), required=False)),
    signature(InputSpec("inputs", group=True), float_dtype="bfloat16"),
]
MODELS = {
    "onnx": onnx_model("w.data", offset=0, length=24),
    "torchscript": torchscript(),
    "zip": zipped({"m/model.onnx": onnx_model(), "inner.zip": zipped({"x.csv": "1,2"})}),
}
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.sampled_from([0, 1, 1, 1, 4, 9999]), st.binary(max_size=2)),
    min_size=1,
    max_size=3,
)


def edited(data, edits):
    data = bytearray(data.encode() if isinstance(data, str) else data)
    for position, length, replacement in edits:
        start = position % (len(data) + 1)
        data[start : start + length] = replacement.ljust(length, b"\xff")[:length] if length in (1, 4) else replacement
    return bytes(data)


def check(model=None, batch=None):
    with TemporaryDirectory() as folder:
        write(Path(folder), {"w.data": WEIGHT.tobytes()})
        files = {"model": onnx_model() if model is None else model, "batch": npz(x=X) if batch is None else batch}
        refusals = []
        try:
            with open_upload(write(Path(folder), files)) as upload:
                entries = read_entries(upload.batches)
        except BadInput as error:
            refusals.append(error)
        for takes in [] if refusals else SIGNATURES:
            for loss in ("auto", "mse"):
                try:
                    assert bind(entries, takes, Options(loss=loss)).inputs
                except BadInput as error:
                    refusals.append(error)
    for error in refusals:
        assert error.remedy
        assert str(error).isprintable()
        assert folder not in str(error)


@given(data=st.binary(max_size=200))
def test_any_bytes(data):
    check(batch=data)
    check(model=data)


@pytest.mark.parametrize("form", FORMS)
@given(edits=EDITS)
def test_a_damaged_batch(form, edits):
    check(batch=edited(FORMS[form], edits))


@pytest.mark.parametrize("model", MODELS)
@given(edits=EDITS)
def test_a_damaged_model(model, edits):
    check(model=edited(MODELS[model], edits))


@settings(max_examples=200)
@given(form=st.sampled_from(sorted(SAVED_FORMS)), edits=EDITS)
def test_a_damaged_table(form, edits):
    check(batch=edited(SAVED_FORMS[form], edits))


PIECES = [
    "0",
    "1",
    "2",
    "234",
    "-",
    ".",
    ",",
    ",",
    ";",
    "\t",
    " ",
    "\n",
    "\n",
    '"',
    "e",
    "x",
    "id",
    "target",
    "nan",
    "#",
]


@settings(max_examples=300)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=25))
def test_anything_like_a_table(pieces):
    check(batch="".join(pieces))


KEYS = st.sampled_from(
    ["x", "a", "", "inputs", "name", "shape", "data", "datatype", "target", "array", "polygraphy_class"]
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(document=DOCUMENTS)
def test_any_json(document):
    check(batch=json.dumps(document))


@settings(max_examples=200)
@given(
    values=arrays.arrays(np.float32, st.tuples(st.integers(1, 4), st.integers(2, 4))),
    style=st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from([0, 1, 2]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_table_keeps_its_values_in_any_dialect(values, style, quoting, above, encoding):
    (delimiter, mark), text = style, io.StringIO()
    rows = [[f"{value:.9e}".replace(".", mark) for value in row] for row in values]
    top = [[f"größe {index}" for index in range(values.shape[1])], ["A title"]][:above][::-1]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(top + rows)
    with TemporaryDirectory() as folder:
        read = load(Path(folder), {"batch.csv": text.getvalue().encode(encoding)}).inputs["x"]
    assert_same(np.isnan(read), np.isnan(values))
    assert_same(read[~np.isnan(read)], values[~np.isnan(values)])
