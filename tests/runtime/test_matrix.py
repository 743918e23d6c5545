"""Input rules that the libraries share, or differ in."""

import json

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import RandomForestRegressor

from deeptlf_runtime import TreeModel
from deeptlf_runtime.importers import import_model
from deeptlf_runtime.matrix import to_matrix
from deeptlf_runtime.rules import Conventions, InputRules, restored
from tests.runtime.shops import LIBRARIES, fitted

VALUES = InputRules(Conventions(holds_values=True), 1)


def booster(library, name, **params):
    return lambda: getattr(pytest.importorskip(library), name)(n_estimators=3, n_jobs=1, **params)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomForestRegressor(2, random_state=0),
        booster("xgboost", "XGBRegressor"),
        booster("lightgbm", "LGBMRegressor", verbose=-1),
    ],
)
def test_sparse_cells_stored_twice(make, dtype):
    words = np.random.default_rng(0).integers(0, 5, 600)

    def counts():
        return scipy.sparse.csr_matrix((np.ones(600, dtype), words.copy(), np.arange(0, 601, 6)))

    dense = counts().toarray()
    model, rows = make().fit(dense, 2 * dense[:, 0] - dense[:, 1]), counts()
    ours = TreeModel.from_model(model)
    if np.allclose(model.predict(counts()), model.predict(dense)):
        np.testing.assert_allclose(ours.predict(rows), model.predict(dense), atol=1e-5)
    else:
        with pytest.raises(ValueError, match="sum_duplicates"):
            ours.predict(rows)
    assert rows.nnz == 600


@pytest.mark.parametrize("keeps_float64", [False, True])
def test_shortcuts_give_what_the_long_way_gives(keeps_float64):
    pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    rules = InputRules(Conventions(keeps_float64), 3)
    frame = pd.DataFrame({"a": [2**60 + 2**36 + 1], "b": np.float32(0.1), "c": True})
    for rows in (frame, frame.astype("float32"), frame.astype("float64")):
        expected = to_matrix(rules, pa.table(rows))
        nullable = rows.astype({"b": rows.b.dtype.name.title()})
        for same in (
            rows,
            nullable,
            pl.from_pandas(rows),
            pl.from_pandas(rows).cast({"c": pl.Float32}),
        ):
            found = to_matrix(rules, same)
            assert found.dtype == expected.dtype and (found == expected).all()
    for dtype in (np.float32, np.float64):
        X = np.asfortranarray(np.arange(6, dtype=dtype).reshape(2, 3) / 7)
        found, expected = to_matrix(rules, X), to_matrix(rules, np.ma.array(X))
        assert (
            found.flags.c_contiguous and found.dtype == expected.dtype and (found == expected).all()
        )


def test_the_result_is_never_the_callers_memory():
    X = np.ones((2, 3), np.float32)
    assert not np.shares_memory(to_matrix(InputRules(Conventions(), 3), X), X)


@pytest.mark.parametrize("library", LIBRARIES)
def test_rules_are_stored_whole(library):
    rules = import_model(fitted(library)).rules
    stored = rules.stored()
    document = json.loads(json.dumps(stored | {"derived": None}, allow_nan=False))
    assert restored(document | {"derived": stored["derived"]}) == rules
    with pytest.raises(ValueError, match="out of range"):
        restored(document | {"labels": [[9, ["a"]]]})


@pytest.mark.parametrize("values", [[5, None, 7], [5.0, None, 7.0]])
def test_a_gap_in_an_arrow_dictionary_stays_a_gap(values):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"a": pa.array(values).dictionary_encode()})
    np.testing.assert_array_equal(to_matrix(VALUES, table)[:, 0], [5, np.nan, 7])


def test_an_arrow_dictionary_of_string_views():
    pa, pl = map(pytest.importorskip, ("pyarrow", "polars"))
    table = pa.table(pl.DataFrame({"a": pl.Series(["5", None, "7"], dtype=pl.Categorical)}))
    np.testing.assert_array_equal(to_matrix(VALUES, table)[:, 0], [5, np.nan, 7])
