"""Input rules that the libraries share, or differ in."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import RandomForestRegressor

from deeptlf_runtime.reading.source_input import to_tensor
from deeptlf_runtime.rules import InputRules
from tests.runtime.importers.probes import wrap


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
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = wrap(model).predict_margin(rows)
    np.testing.assert_allclose(found, model.predict(counts()), atol=1e-5)
    assert bool(caught) != np.allclose(found, model.predict(dense), atol=1e-5)
    assert rows.nnz == 600


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost", "sklearn", "histogram"])
def test_shortcuts_give_what_the_long_way_gives(library):
    pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    rules = InputRules(library, 3)
    frame = pd.DataFrame({"a": [2**60 + 2**36 + 1], "b": np.float32(0.1), "c": True})
    for rows in (frame, frame.astype("float32"), frame.astype("float64")):
        expected = to_tensor(rules, pa.table(rows))
        nullable = rows.astype({"b": rows.b.dtype.name.title()})
        for same in (
            rows,
            nullable,
            pl.from_pandas(rows),
            pl.from_pandas(rows).cast({"c": pl.Float32}),
        ):
            found = to_tensor(rules, same)
            assert found.dtype == expected.dtype and found.equal(expected)
    for dtype in (np.float32, np.float64):
        X = np.asfortranarray(np.arange(6, dtype=dtype).reshape(2, 3) / 7)
        found, expected = to_tensor(rules, X, copy=False), to_tensor(rules, np.ma.array(X))
        assert found.is_contiguous() and found.dtype == expected.dtype and found.equal(expected)


def test_result_shares_memory_only_when_asked():
    rules, X = InputRules("xgboost", 3), np.ones((2, 3), np.float32)
    assert not np.shares_memory(to_tensor(rules, X).numpy(), X)
    assert np.shares_memory(to_tensor(rules, X, copy=False).numpy(), X)


@pytest.mark.parametrize("values", [[5, None, 7], [5.0, None, 7.0]])
def test_a_gap_in_an_arrow_dictionary_stays_a_gap(values):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"a": pa.array(values).dictionary_encode()})
    np.testing.assert_array_equal(to_tensor(InputRules("sklearn", 1), table)[:, 0], [5, np.nan, 7])


def test_an_arrow_dictionary_of_string_views():
    pa, pl = map(pytest.importorskip, ("pyarrow", "polars"))
    table = pa.table(pl.DataFrame({"a": pl.Series(["5", None, "7"], dtype=pl.Categorical)}))
    np.testing.assert_array_equal(to_tensor(InputRules("sklearn", 1), table)[:, 0], [5, np.nan, 7])
